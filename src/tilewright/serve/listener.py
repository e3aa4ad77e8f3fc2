from tilewright.serve.options import listen as listen  # TRANSITIONAL
