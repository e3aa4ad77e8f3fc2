from tilewright.runtime.tuning.tunable import report_spills

report = report_spills  # TRANSITIONAL
