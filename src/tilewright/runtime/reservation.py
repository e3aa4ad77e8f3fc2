from tilewright.runtime.device import reserve_sms as reserve_sms  # TRANSITIONAL
from tilewright.runtime.device import reserved_sms as reserved_sms
