from tilewright.ops.checks import any_autocast as any_autocast  # TRANSITIONAL
