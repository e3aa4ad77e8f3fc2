from tilewright.engine.request import Draw as Draw  # TRANSITIONAL
from tilewright.engine.request import Job as Job
from tilewright.engine.request import Piece as Piece
