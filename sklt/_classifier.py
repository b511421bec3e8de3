"""The classifier: its parameters, and what is particular to one label an image."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ._base import BalancedClassifier
from ._estimator import ImageEstimator
from ._model import Decision
from ._targets import Labels, Targets, estimate_prior, resolve_target_prior

if TYPE_CHECKING:
    from ._training import Task, TrainingConfig


class LongTailImageClassifier(BalancedClassifier, ImageEstimator):
    """An image classifier for data in which some classes are rare.

    Parameters
    ----------
    backbone : str, Backbone or nn.Module, default="auto"
        A name in `sklt.backbones.BACKBONES`, "timm/<name>", or a module from
        images to features, of which a copy is trained. "auto" is
        `Pretrained(finetune="auto")`, or "fastnet" for images under 24 px or with other
        than 1 or 3 channels. Training settings override its recipe, never the choice.
    sampler : str, sampler or None, default=None
        A name in `sklt.samplers.SAMPLERS`, or any imbalanced-learn sampler.
    loss : str, Loss or callable, default="auto"
        A name in `sklt.losses.LOSSES`, or a function of `(logits, y)`. "auto" is
        Balanced Softmax, or cross-entropy when `rebalance` is set.
    augment : str, list, callable or None, default="auto"
        A name in `sklt.augment.AUGMENTATIONS`, steps, torchvision transforms, or a
        function of a float N×C×H×W batch in 0–1. "auto" never changes a label.
    rebalance : str, Rebalancer or None, default=None
        A second stage on the frozen network, from `sklt.rebalance.REBALANCERS`.
    target_prior : "uniform", "train", dict or None, default=None
        The class distribution expected in use. None leaves the model's own, `prior_`,
        which by default is uniform. Changing it needs no refit.
    image_shape : tuple or None, default=None
        The shape of one image, for flat rows.
    image_size : int, (int, int) or "auto", default="auto"
        The size that the network sees.
    resize : {"auto", "stretch", "pad"}, default="auto"
        How images reach that size; none is cropped. "pad" keeps their proportions, and
        "auto" pads if they predict the class.
    pixel_range : (float, float) or "auto", default="auto"
        The pixel values that map to 0 and 1. "auto" estimates them in `fit`.
    loader : callable or None, default=None
        A function from a path to an array, for files that Pillow cannot read.
    time_limit : float or None, default=None
        Seconds for the whole `fit`. The image size, the epochs and whether to fine-tune are
        then sized from throughput measured on this device, unless you set them. With None,
        the plan does not depend on the machine.
    max_epochs, batch_size : int or "auto", default="auto"
        Here and in the next five, "auto" leaves the choice to the backbone's recipe.
    optimizer : str or torch optimizer class, default="auto"
        "muon", "sgd", "adam", "adamw" or "adadelta".
    lr, momentum, weight_decay : float or "auto", default="auto"
        The optimizer's settings. `lr` is the peak learning rate.
    schedule : str or callable, default="auto"
        "linear", "warmup_linear", "cosine", "step" (a tenth at 60% and again at 80%),
        "constant", or a function from progress, 0 to 1, to a factor on `lr`.
    validation_fraction : float, default=0.0
        The fraction of each class to hold out and score after each epoch.
    early_stopping : bool or int, default=False
        Stop when balanced accuracy on the validation set has stalled, for this
        many epochs if a number, and keep the best weights. With no validation set,
        a tenth is held out. If that is too few images to rank the epochs (about 20
        of each of two classes, or 7 of each of ten), all epochs run on all images.
        True also never stops on so small a validation set of your own.
    callbacks : list of skorch callbacks or None, default=None
        Added to the training loop of the main stage.
    checkpoint : path or None, default=None
        A directory where each epoch is saved, and from which the same fit resumes.
    memory : path, joblib.Memory or None, default=None
        A cache of decoded images, features and trained first stages.
    device : str or torch.device, default="auto"
        "auto" is CUDA, then MPS, then the CPU.
    precision : {"auto", "float32", "bfloat16"}, default="auto"
        "auto" is bfloat16 where the hardware has it and the network is large.
    random_state : int, RandomState or None, default=None
        With `memory` or `checkpoint`, None stands for 0.
    verbose : bool or "auto", default="auto"
        "auto" shows progress on long work, in a terminal or notebook.

    Attributes
    ----------
    classes_ : ndarray
        The sorted labels, in the order of the probabilities' columns.
    class_counts_ : ndarray
        The images of each class that were trained on.
    prior_ : ndarray or None
        The class prior that the model learned; None after a plain callable loss.
    backbone_ : Backbone
        The backbone that was used.
    recipe_ : Bunch
        What each "auto" became. `evidence` says why `backbone_` was chosen. `tilt` is
        tau of the post-hoc logit adjustment: `tau * log(class counts)` was subtracted.
    net_ : skorch.NeuralNetClassifier
        The network behind skorch's interface, trimmed for prediction.
    history_ : skorch.history.History
        One row for each epoch of the main stage.
    temperature_ : float
        1 until `calibrate` is called.

    Examples
    --------
    >>> from sklt.datasets import load_digits_lt
    >>> digits = load_digits_lt()
    >>> clf = LongTailImageClassifier("linear", max_epochs=5, random_state=0)
    >>> clf.fit(digits.X, digits.y).score(digits.X_test, digits.y_test) > 0.8
    True
    """

    def __init__(
        self,
        backbone: Any = "auto",
        *,
        sampler: Any = None,
        loss: Any = "auto",
        augment: Any = "auto",
        rebalance: Any = None,
        target_prior: Any = None,
        image_shape: tuple[int, ...] | None = None,
        image_size: Any = "auto",
        resize: str = "auto",
        pixel_range: Any = "auto",
        loader: Any = None,
        time_limit: float | None = None,
        max_epochs: int | str = "auto",
        batch_size: int | str = "auto",
        optimizer: Any = "auto",
        lr: float | str = "auto",
        momentum: float | str = "auto",
        weight_decay: float | str = "auto",
        schedule: Any = "auto",
        validation_fraction: float = 0.0,
        early_stopping: bool | int = False,
        callbacks: list[Any] | None = None,
        checkpoint: Any = None,
        memory: Any = None,
        device: Any = "auto",
        precision: str = "auto",
        random_state: Any = None,
        verbose: bool | str = "auto",
    ) -> None:
        self.backbone = backbone
        self.sampler = sampler
        self.loss = loss
        self.augment = augment
        self.rebalance = rebalance
        self.target_prior = target_prior
        self.image_shape = image_shape
        self.image_size = image_size
        self.resize = resize
        self.pixel_range = pixel_range
        self.loader = loader
        self.time_limit = time_limit
        self.max_epochs = max_epochs
        self.batch_size = batch_size
        self.optimizer = optimizer
        self.lr = lr
        self.momentum = momentum
        self.weight_decay = weight_decay
        self.schedule = schedule
        self.validation_fraction = validation_fraction
        self.early_stopping = early_stopping
        self.callbacks = callbacks
        self.checkpoint = checkpoint
        self.memory = memory
        self.device = device
        self.precision = precision
        self.random_state = random_state
        self.verbose = verbose

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        X_val: Any = None,
        y_val: Any = None,
    ) -> Self:
        """Train a new model. If that fails, the previous one is kept.

        Parameters
        ----------
        X : array, tensor, or sequence of paths or PIL images
            Arrays are N×H×W, N×H×W×C or N×C×H×W, or flat rows with `image_shape`.
        y : array-like of shape (n_samples,)
        sample_weight : array-like of shape (n_samples,), default=None
            Scales each row's loss; 0 removes the row. A balancing loss cancels
            weights that are the same for a whole class: use `target_prior` for costs.
        groups : array-like of shape (n_samples,), default=None
            The object that each image shows, such as a part or a patient. The rows of one
            group in one class count as one sample, and no split divides a group.
        X_val, y_val : default=None
            A validation set, in place of `validation_fraction`.
        """
        return self._fit(X, y, sample_weight, groups, X_val, y_val)

    def _get_task(self) -> "Task":
        from ._training import Task

        return Task()

    def _check_before_training(self, config: "TrainingConfig", targets: Targets) -> None:
        if self.target_prior is None:
            return
        resolve_target_prior(self.target_prior, targets.classes, targets.counts)
        if config.rebalancer is None:
            criterion = config.loss.build(dict(zip(targets.classes.tolist(), targets.counts)))
            Decision(targets.classes, criterion.learned_prior()).require_prior("target_prior")

    def _get_decision(self) -> Decision:
        decision = super()._get_decision()
        if self.target_prior is None:
            return decision
        prior = resolve_target_prior(self.target_prior, self.classes_, self.class_counts_)
        return replace(decision, target_prior=prior)

    @property
    def prior_(self) -> np.ndarray | None:
        return self._model_.decision.prior

    @property
    def temperature_(self) -> float:
        return self._model_.decision.temperature

    def decision_function(self, X: Any) -> np.ndarray:
        """Return the logits; with two classes, the log-odds of the second."""
        logits = self._map_scores(X, self._get_decision().compute_logits)
        return logits[:, 1] - logits[:, 0] if logits.shape[1] == 2 else logits

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Return the logarithm of `predict_proba`."""
        decision = self._get_decision()
        return self._map_scores(X, lambda scores: decision.compute_logits(scores).log_softmax(1))

    def calibrate(self, X_val: Any, y_val: Any) -> Self:
        """Fit `temperature_` on held-out images, allowing for their class distribution.

        Unlike `CalibratedClassifierCV`, this does not bring the imbalance back.

        References
        ----------
        C. Guo, G. Pleiss, Y. Sun and K. Q. Weinberger, "On Calibration of Modern Neural
        Networks", ICML 2017.
        """
        from ._training import fit_temperature

        scores = self._compute_scores(X_val)
        labels = Labels.from_known_classes(self.classes_, y_val, len(scores), "y_val")
        decision = fit_temperature(self._model_.decision, scores, labels)
        self._model_ = replace(self._model_, decision=decision)
        return self

    def estimate_prior(self, X: Any, max_iter: int = 1000, tol: float = 1e-4) -> dict[Any, float]:
        """Estimate the class prior of unlabelled images, as a dict for `target_prior`.

        It needs calibrated probabilities and many images. EM stops after `max_iter`
        rounds, or once the mean change is below `tol`.

        References
        ----------
        M. Saerens, P. Latinne and C. Decaestecker, "Adjusting the Outputs of a Classifier
        to New a Priori Probabilities: A Simple Procedure", Neural Computation 14, 2002.
        """
        scores, decision = self._compute_scores(X), self._model_.decision
        learned = decision.require_prior("estimate_prior")
        prior = estimate_prior(
            decision.compute_probabilities(scores).numpy(), learned, max_iter, tol
        )
        return dict(zip(self.classes_.tolist(), prior.tolist()))
