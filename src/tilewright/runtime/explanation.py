from tilewright.runtime.tuning.tunable import Explanation as Explanation  # TRANSITIONAL
from tilewright.runtime.tuning.tunable import explain as explain
