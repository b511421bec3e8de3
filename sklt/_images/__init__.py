"""Any `X`, as batches of pixels."""

from ._aspect import resolve_resize
from ._batch_loader import BatchLoader, SubsetLoader
from ._duplicates import find_duplicates, match_duplicates
from ._failures import PLUGIN_EXTENSIONS
from ._feature_loader import FeatureLoader
from ._format import InputFormat, check_image_size
from ._image_loader import ImageLoader
from ._inputs import as_source
from ._items import list_paths
from ._leaks import find_input_duplicates, select_unseen_images, warn_conflicting_labels
from ._loading import check_images
from ._range import Limits, PixelRange, check_pixel_range
from ._resize import Size, check_resize
from ._source import ImageSource, Shape
