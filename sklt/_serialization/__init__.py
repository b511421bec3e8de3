"""Models as files: the saved format, its migrations, and export."""

from ._file import load, save
from ._onnx import export
from ._predictor import Predictor
