from tilewright.serve.server import warm_up as warm_up  # TRANSITIONAL
