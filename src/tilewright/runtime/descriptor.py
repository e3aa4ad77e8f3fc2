from tilewright.runtime.tensor_map import ALIGNMENT, LONGEST_BOX_SIDE, MOST_AXES, Descriptor  # TRANSITIONAL

__all__ = ["ALIGNMENT", "LONGEST_BOX_SIDE", "MOST_AXES", "Descriptor"]
