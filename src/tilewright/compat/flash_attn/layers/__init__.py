from tilewright.compat.flash_attn.layers import rotary as rotary
