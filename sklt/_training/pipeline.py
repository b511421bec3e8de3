"""The order of the steps in one fit: loop, head, calibration."""

from dataclasses import dataclass

import numpy as np
import torch

from .._images import BatchLoader, FeatureLoader, SubsetLoader
from .._model import FittedModel, Head, InDistributionScorer, Network
from .._targets import Targets
from .._utils.progress import label_progress_bars
from .._utils.seeds import fork_random_state_exclusively
from ..augment import Augmentation
from .calibration.logit_adjustment import (
    LogitAdjustment,
    estimate_from_held_out,
    estimate_from_mosaics,
)
from .config import TrainingConfig
from .context import FitContext, RandomStream
from .dataset import TrainingData
from .encoding import FeatureExtractor
from .heads.initialization import create_head, create_head_network
from .heads.refit import MIN_REFIT_ROWS, average_with_lda, split_calibration
from .heads.second_stage import HeadStage
from .loop.callbacks import make_divergence_error
from .loop.data_loader import ValidationDataLoader
from .loop.stage import Stage, TrainingResult
from .plan import TrainingPlan
from .weight_interpolation import copy_parameters, interpolate_parameters


def fit_model(
    config: TrainingConfig,
    context: FitContext,
    plan: TrainingPlan,
    train: TrainingData,
    valid: TrainingData | None,
    is_fold: bool = False,
) -> FittedModel:
    """Train a linear probe or the whole network, then run any second stage, and calibrate.

    With `is_fold`, the model only gives logits, so its in-distribution score is not fitted.
    """
    extractor = FeatureExtractor(context, plan, train)
    return _Pipeline(config, context, plan, train, extractor).fit(valid, is_fold)


def _supports_lda(prior: np.ndarray) -> bool:
    """Return whether a head with `prior` can be averaged with LDA, which has a uniform one."""
    return np.allclose(prior, prior[0])


@dataclass
class _Pipeline:
    config: TrainingConfig
    context: FitContext
    plan: TrainingPlan
    data: TrainingData
    extractor: FeatureExtractor
    #: Some rows and their features under the final weights, which need not be computed again.
    _final_features: tuple[np.ndarray, np.ndarray] | None = None

    def fit(self, valid: TrainingData | None, is_fold: bool) -> FittedModel:
        config, context, plan, extractor = self.config, self.context, self.plan, self.extractor
        targets, adjustment = self.data.targets, LogitAdjustment()
        rows, held_out = np.arange(len(targets)), np.zeros(0, dtype=int)
        if self._refits_head and valid is None and not config.sampler.depends_on_rows:
            rng = context.create_rng(RandomStream.CALIBRATION_ROWS)
            rows, held_out = split_calibration(targets, rng)
        pretrained = copy_parameters(extractor.encoder) if self._refits_head else {}
        result = self._run_main_stage(rows, valid)
        head, prior = result.head, result.prior
        if config.rebalancer is not None:
            stage = HeadStage(config, context, plan, extractor, targets, head.cpu(), prior)
            config.rebalancer.apply(stage)
            head, prior = stage.head.cpu(), stage.prior
        elif self._refits_head and prior is not None:
            # The trained head alone would not follow the change in the features.
            if _supports_lda(prior):
                interpolate_parameters(extractor.encoder, pretrained)
            head, adjustment = self._refit_head(head.cpu(), prior, rows, held_out, valid)
        else:
            network, loader = Network(extractor.encoder, head), extractor.loader.to(context.device)
            rng = context.create_rng(RandomStream.MOSAICS)
            adjustment = estimate_from_mosaics(
                network, extractor.precision, loader, targets, prior, plan.recipe.logits, rng
            )
            adjustment.apply_to(head.cpu(), targets.sample_counts)
        self._check_above_chance(head, prior)
        return FittedModel(
            Network(extractor.encoder, head),
            plan.backbone,
            extractor.loader.format,
            config.task.create_decision(targets, prior),
            InDistributionScorer(head, extractor.encoder.part_sizes[0])
            if is_fold
            else self._fit_in_distribution_scorer(head),
            context.device,
            extractor.precision,
            {**plan.to_report(config), "tilt": adjustment.tau},
            result.history,
        )

    @property
    def _refits_head(self) -> bool:
        """Whether a fine-tuned softmax head is refitted and calibrated after the main stage."""
        config, backbone = self.config, self.plan.backbone
        spec = config.task.get_head_spec(config.loss, len(self.data.targets.classes))
        is_finetuned = backbone.pretrained and not backbone.frozen and config.rebalancer is None
        is_softmax = config.loss.supports_head_refit and not (spec.cosine or spec.sigmoid)
        return is_finetuned and is_softmax and config.task.supports_head_refit

    def _run_main_stage(self, rows: np.ndarray, valid: TrainingData | None) -> TrainingResult:
        """Train on `rows` of the data."""
        config, context, plan, extractor = self.config, self.context, self.plan, self.extractor
        targets, validation = self.data.targets, None
        loader: BatchLoader
        if plan.is_linear_probe:
            loader = FeatureLoader(extractor.compute_features())
        else:
            loader = extractor.loader.preload_images()
        if len(rows) < len(targets):
            loader = SubsetLoader(loader, rows)
            targets = targets.select_rows(rows)
        if valid is not None:
            images = extractor.create_loader(valid.source)
            valid_loader = (
                FeatureLoader(extractor.embedder(images)) if plan.is_linear_probe else images
            )
            validation = ValidationDataLoader(valid_loader.to(context.device), valid.targets)
        stage = Stage(config, context, plan.recipe, loader, targets, Augmentation(plan.augment))
        if config.rebalancer is not None:
            final_prior = stage.get_learned_prior(plan.recipe.max_epochs - 1)
            config.rebalancer.check(targets.sample_counts, final_prior)

        if plan.is_linear_probe:
            head = self._create_head(targets, extractor.compute_features())
            return stage.train(create_head_network(head), "float32", validation)
        if plan.backbone.pretrained:
            subsample = np.intersect1d(self.data.subsample_rows(context, plan.size), rows)
            with label_progress_bars("Initialising the head"):
                features = extractor.compute_features(subsample)
            head = self._create_head(self.data.targets.select_rows(subsample), features)
            self._final_features = (subsample, features) if plan.backbone.frozen else None
        else:
            head = self._create_head(targets)
        with fork_random_state_exclusively(context.seed):
            plan.backbone.unfreeze(extractor.encoder)
        result = stage.train(Network(extractor.encoder, head), extractor.precision, validation)
        plan.backbone.finish(extractor.encoder)
        return result

    @torch.no_grad()
    def _refit_head(
        self,
        trained: Head,
        prior: np.ndarray,
        trained_rows: np.ndarray,
        held_out: np.ndarray,
        valid: TrainingData | None,
    ) -> tuple[Head, LogitAdjustment]:
        """Return the final head, calibrated on `valid` or else on the `held_out` rows."""
        data, extractor, counts = self.data, self.extractor, self.data.targets.sample_counts
        rows = np.union1d(
            data.subsample_rows(self.context, self.plan.size, MIN_REFIT_ROWS), held_out
        )
        with label_progress_bars("Refitting the head"):
            self._final_features = rows, extractor.compute_features(rows)
        features = torch.from_numpy(self._final_features[1])

        def fit_head(selected: np.ndarray) -> Head:
            if not _supports_lda(prior):
                return trained
            targets = data.targets.select_rows(selected)
            return average_with_lda(
                trained, features[np.searchsorted(rows, selected)], targets, counts
            )

        # The held-out rows join the final head, after a head without them has scored them.
        head = fit_head(rows)
        scoring_head = fit_head(np.intersect1d(rows, trained_rows)) if len(held_out) else head
        inputs, targets = (
            features[np.searchsorted(rows, held_out)],
            data.targets.select_rows(held_out),
        )
        if valid is not None:
            inputs = torch.from_numpy(extractor.embedder(extractor.create_loader(valid.source)))
            targets = valid.targets
        logits = scoring_head(inputs) - torch.from_numpy(np.log(prior))
        adjustment = estimate_from_held_out(logits, targets, counts)
        # The temperature must not scale the prior.
        head.lean(1 / prior)
        adjustment.apply_to(head, counts).lean(prior)
        return head, adjustment

    def _create_head(self, targets: Targets, features: np.ndarray | None = None) -> Head:
        backbone, encoder = self.plan.backbone, self.extractor.encoder
        return create_head(self.config, self.context, backbone, encoder, targets, features)

    def _fit_in_distribution_scorer(self, head: Head) -> InDistributionScorer:
        scorer, targets = (
            InDistributionScorer(head, self.extractor.encoder.part_sizes[0]),
            self.data.targets,
        )
        if self._final_features is not None:
            rows, features = self._final_features
            # An image with no tag has no class to be compared with.
            has_class = targets.strata[rows] < len(targets.classes)
            rows, features = rows[has_class], features[has_class]
        else:
            # A linear probe has every row's features already.
            n_epochs = np.inf if self.plan.is_linear_probe else self.plan.recipe.max_epochs
            rng = self.context.create_rng(RandomStream.STATISTICS_ROWS)
            rows = scorer.select_rows(targets, n_epochs, rng)
            features = self.extractor.compute_features(rows)
        return scorer.fit(torch.from_numpy(features), targets.select_rows(rows), head)

    @torch.no_grad()
    def _check_above_chance(self, head: Head, prior: np.ndarray | None) -> None:
        """Raise if too high a learning rate left the model at chance, with a finite loss."""
        plan, targets = self.plan, self.data.targets
        if not plan.default_lr or plan.recipe.lr < 5 * plan.default_lr:
            return
        rng = self.context.create_rng(RandomStream.STATISTICS_ROWS)
        rows = np.sort(rng.permutation(len(targets))[:1024])
        scores = head.scores(head(torch.from_numpy(self.extractor.compute_features(rows)))).numpy()
        if prior is not None:
            scores -= np.log(prior)
        minimum = min(2 * targets.chance_score, targets.chance_score + 0.1)
        if (
            not np.isfinite(scores).all()
            or targets.select_rows(rows).compute_score(scores) < minimum
        ):
            raise make_divergence_error(plan.recipe, "its training score is at chance level")
