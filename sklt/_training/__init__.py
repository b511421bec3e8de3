"""From labelled images and parameters to a fitted model."""

from .backbone_selection import resolve_plan, select_initial_backbone
from .calibration.temperature import fit_temperature
from .config import TrainingConfig
from .context import FitContext
from .cross_fitting import calibrate_tagger
from .dataset import TrainingData
from .pipeline import fit_model
from .plan import TrainingPlan
from .tasks import MultilabelTask, Task
