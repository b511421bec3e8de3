"""skorch's callbacks that score, save and log, in fits, searches and cached stages."""

import pickle

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from skorch.callbacks import (
    BatchScoring,
    Callback,
    Checkpoint,
    EarlyStopping,
    EpochScoring,
    Freezer,
    GradientNormClipping,
    Initializer,
    InputShapeSetter,
    LoadInitState,
    LRScheduler,
    MlflowLogger,
    PassthroughScoring,
    PrintLog,
    ProgressBar,
    TensorBoard,
    TrainEndCheckpoint,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

from sklt.backbones import Pretrained

from ...helpers.drawings import make_patterns
from ...helpers.estimators import (
    BatchRecorder,
    FailOnTrainBegin,
    have_same_probabilities,
    make_linear_classifier,
    make_tiny_classifier,
    save_random_weights,
)
from ...helpers.multilabel import make_tagged_images, make_tagger

pytestmark = pytest.mark.filterwarnings("ignore:codecs.open")
BOTH_ESTIMATORS = pytest.mark.parametrize(
    ("make_estimator", "data"),
    [(make_linear_classifier, make_patterns()), (make_tagger, make_tagged_images())],
    ids=["labels", "tags"],
)


def split_validation(data):
    """Return the arguments of `fit`, with every third row as the validation set."""
    (X, y), is_valid = data, np.arange(len(data[1])) % 3 == 0
    return {"X": X[~is_valid], "y": y[~is_valid], "X_val": X[is_valid], "y_val": y[is_valid]}


@pytest.fixture
def mlflow_client(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    from mlflow import MlflowClient

    return MlflowClient((tmp_path / "mlruns").as_uri())


def get_mlflow_values(client, run, key="train_loss"):
    metrics = client.get_metric_history(run.info.run_id, key)
    return [metric.value for metric in sorted(metrics, key=lambda metric: metric.step)]


def get_tensorboard_values(directory):
    accumulators = [EventAccumulator(str(path)).Reload() for path in sorted(directory.iterdir())]
    return [
        event.value
        for accumulator in accumulators
        if accumulator.Tags()["scalars"]
        for event in accumulator.Scalars("Loss/train_loss")
    ]


def test_print_log_prints_each_epoch_and_nothing_else_prints(train, capsys):
    make_linear_classifier(early_stopping=1).fit(*make_patterns((600, 400)))
    assert not capsys.readouterr().out
    make_linear_classifier(max_epochs=3, callbacks=[PrintLog()]).fit(*train)
    header, _, *rows = capsys.readouterr().out.splitlines()
    assert "train_loss" in header and [row.split()[0] for row in rows] == ["1", "2", "3"]


def test_progress_bar_counts_batches_and_shows_a_float_loss(train):
    bar = ProgressBar()
    make_linear_classifier(max_epochs=1, batch_size=22, callbacks=[bar]).fit(*train)
    assert bar.pbar_.n == bar.pbar_.total == 4
    assert float(bar.pbar_.postfix.removeprefix("train_loss=")) > 0


@pytest.mark.parametrize("use_caching", [True, False])
@pytest.mark.parametrize(
    ("make_estimator", "data", "scoring"),
    [
        (make_linear_classifier, make_patterns(), "balanced_accuracy"),
        (make_linear_classifier, make_patterns((60, 20)), "roc_auc"),
        (make_tagger, make_tagged_images(), "f1_micro"),
        (make_tagger, make_tagged_images(shares=(0.5, 0.2)), "average_precision"),
    ],
)
def test_scoring_callbacks_score_without_changing_the_model(
    make_estimator, data, scoring, use_caching
):
    options = {"lower_is_better": False, "use_caching": use_caching}
    callbacks = [
        EpochScoring(scoring, name="valid_score", **options),
        EpochScoring(scoring, name="train_score", on_train=True, **options),
        BatchScoring(scoring, name="batch_score", **options),
        PassthroughScoring("valid_batch_size"),
    ]
    arguments = split_validation(data)
    model = make_estimator(callbacks=callbacks).fit(**arguments)
    last_epoch = model.history_[-1]
    assert min(last_epoch["valid_score"], last_epoch["train_score"]) > 0.8
    assert last_epoch["batch_score"] == pytest.approx(last_epoch["valid_score"])
    assert have_same_probabilities(model, make_estimator().fit(**arguments), data[0])


def test_callback_datasets_yield_one_image_and_target_per_row(train):
    class CheckDatasets(Callback):
        def on_epoch_end(self, net, dataset_train, dataset_valid, **kwargs):
            images, targets = zip(*dataset_valid)
            np.testing.assert_array_equal(targets, train[1][::3])
            expected = net.predict_proba(dataset_valid)
            np.testing.assert_allclose(net.predict_proba(torch.stack(images)), expected, atol=1e-5)
            assert len(net.predict_proba(dataset_train)) == len(dataset_train) == 58
            net.history.record("checked", True)

    clf = make_tiny_classifier(max_epochs=1, precision="float32", callbacks=[CheckDatasets()])
    assert clf.fit(**split_validation(train)).history_[0, "checked"]


@BOTH_ESTIMATORS
def test_pickled_net_predicts_and_holds_no_images(tmp_path, make_estimator, data):
    recorder = BatchRecorder()
    checkpoint = Checkpoint(monitor=lambda net: True, f_pickle="net.pkl", dirname=tmp_path)
    model = make_estimator(
        max_epochs=2, schedule=lambda progress: 1.0, callbacks=[checkpoint, recorder]
    ).fit(**split_validation(data))
    content = (tmp_path / "net.pkl").read_bytes()
    net, (images, targets) = pickle.loads(content), recorder.valid_[-1]
    assert net.history[:, "train_loss"] == model.history_[:, "train_loss"]
    assert (net.predict(images) == targets).mean() > 0.7
    assert len(content) < data[0].nbytes + 10_000


def test_pickled_net_holds_lora_weights(tmp_path, train):
    _, weights = save_random_weights(tmp_path, "test_vit")
    backbone = Pretrained("test_vit", finetune="lora", weights=weights)
    recorder, checkpoint = BatchRecorder(), TrainEndCheckpoint(f_pickle="net.pkl", dirname=tmp_path)
    clf = make_linear_classifier(
        backbone=backbone, image_size=32, max_epochs=1, callbacks=[checkpoint, recorder]
    )
    clf.fit(*train)
    net = pickle.loads((tmp_path / "train_end_net.pkl").read_bytes())
    images, _ = recorder.train_[-1]
    np.testing.assert_allclose(net.predict_proba(images).sum(1), 1, atol=1e-5)


@pytest.mark.parametrize("use_safetensors", [False, True])
def test_checkpoint_restores_the_monitored_epoch(tmp_path, train, use_safetensors):
    messages = []
    checkpoint = Checkpoint(
        monitor=lambda net: len(net.history) == 1,
        f_optimizer=None if use_safetensors else "optimizer.pt",
        dirname=tmp_path,
        load_best=True,
        use_safetensors=use_safetensors,
        sink=messages.append,
    )
    clf = make_tiny_classifier(max_epochs=2, validation_fraction=0.2, callbacks=[checkpoint]).fit(
        *train
    )
    assert len(clf.history_) == 1 and not [text for text in messages if "Unable" in text]
    saved = (load_file if use_safetensors else torch.load)(tmp_path / "params.pt")
    for name, weight in clf.net_.module_.encoder.named_parameters("encoder"):
        assert torch.equal(weight, saved[name])


def test_load_init_state_continues_from_a_train_end_checkpoint(tmp_path, train):
    checkpoint = TrainEndCheckpoint(dirname=tmp_path, f_pickle="net.pkl")
    first = make_linear_classifier(max_epochs=2, callbacks=[checkpoint]).fit(*train)
    second = make_linear_classifier(max_epochs=3, callbacks=[LoadInitState(checkpoint)]).fit(*train)
    assert len(second.history_) == 3
    assert second.history_[:2, "dur"] == first.history_[:, "dur"]


def test_initializer_follows_random_state(train):
    clf = make_linear_classifier(
        max_epochs=1, callbacks=[Initializer("head.delta", fn=torch.nn.init.normal_)]
    )
    assert have_same_probabilities(clf.fit(*train), clone(clf).fit(*train), train[0])
    assert not have_same_probabilities(
        clf, make_linear_classifier(max_epochs=1).fit(*train), train[0]
    )


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (InputShapeSetter(), "Remove InputShapeSetter"),
        (Checkpoint(), "no validation set"),
        (EarlyStopping(), "no validation set"),
    ],
)
def test_unusable_callback_raises_before_training(train, callback, message):
    with pytest.raises(ValueError, match=message):
        make_linear_classifier(callbacks=[callback, FailOnTrainBegin()]).fit(*train)


@BOTH_ESTIMATORS
def test_grid_search_sets_callback_parameters(make_estimator, data):
    callbacks = [("stop", EarlyStopping("train_loss", threshold=0.999))]
    for patience in (1, 2):
        search = GridSearchCV(
            make_estimator(callbacks=callbacks), {"callbacks__stop__patience": [patience]}, cv=2
        )
        assert len(search.fit(*data).best_estimator_.history_) == 1 + patience
    assert callbacks[0][1].patience == 5


def test_set_params_names_replaces_and_disables_callbacks(train):
    clf = make_linear_classifier(
        callbacks=[Freezer("a"), Freezer("b"), FailOnTrainBegin(), GradientNormClipping]
    )
    clf.set_params(
        callbacks__Freezer_2__at=3,
        callbacks__FailOnTrainBegin=None,
        callbacks__GradientNormClipping__gradient_clip_value=2.0,
    )
    params = clone(clf.fit(*train)).get_params()
    assert (params["callbacks__Freezer_1__at"], params["callbacks__Freezer_2__at"]) == (1, 3)
    assert params["callbacks__GradientNormClipping__gradient_clip_value"] == 2.0
    with pytest.raises(ValueError, match="no callback named 'stop'.*Freezer_1"):
        clf.set_params(callbacks__stop__patience=2)


@BOTH_ESTIMATORS
@pytest.mark.parametrize("close_after_train", [True, False])
def test_tensorboard_logs_a_fit_and_a_search(tmp_path, make_estimator, data, close_after_train):
    callback = TensorBoard(SummaryWriter(tmp_path), close_after_train)
    model = make_estimator(max_epochs=2, callbacks=[callback]).fit(*data)
    np.testing.assert_allclose(get_tensorboard_values(tmp_path), model.history_[:, "train_loss"])
    GridSearchCV(model, {"lr": [0.01]}, cv=2, error_score="raise").fit(*data)
    assert len(get_tensorboard_values(tmp_path)) == 2 * 4


@BOTH_ESTIMATORS
def test_mlflow_logs_a_fit_and_a_search(mlflow_client, make_estimator, data):
    run = mlflow_client.create_run("0")
    logger = MlflowLogger(run, mlflow_client, log_on_batch_end=True, epoch_suffix="")
    model = make_estimator(max_epochs=2, batch_size=64, callbacks=[logger]).fit(*data)
    assert get_mlflow_values(mlflow_client, run) == model.history_[:, "train_loss"]
    batch_losses = np.ravel(model.history_[:, "batches", :, "train_loss"]).tolist()
    assert get_mlflow_values(mlflow_client, run, "train_loss_batch") == batch_losses
    assert len(mlflow_client.list_artifacts(run.info.run_id)) == 4
    GridSearchCV(model, {"lr": [0.01]}, cv=2, error_score="raise").fit(*data)
    assert len(get_mlflow_values(mlflow_client, run)) == 2 * 4


def test_mlflow_without_a_run_raises_before_training(mlflow_client, train):
    with pytest.raises(ValueError, match="no active MLflow run"):
        make_linear_classifier(
            callbacks=[MlflowLogger(client=mlflow_client), FailOnTrainBegin()]
        ).fit(*train)


def test_loggers_work_in_worker_processes(tmp_path, mlflow_client, train):
    from joblib.externals.loky import get_reusable_executor

    # Workers that are already running lack the fixture's environment variables.
    get_reusable_executor().shutdown()
    run, writer = mlflow_client.create_run("0"), SummaryWriter(tmp_path / "runs")
    clf = make_linear_classifier(
        max_epochs=2, callbacks=[TensorBoard(writer), MlflowLogger(run, mlflow_client)]
    )
    GridSearchCV(clf, {"lr": [0.01]}, cv=2, n_jobs=2, error_score="raise").fit(*train)
    assert len(get_tensorboard_values(tmp_path / "runs")) == 2 * 3
    assert len(get_mlflow_values(mlflow_client, run)) == 2 * 3


@pytest.mark.parametrize("store", ["memory", "checkpoint"])
@pytest.mark.parametrize("create_artifact", [True, False])
def test_stored_stage_is_logged_to_a_new_mlflow_run(
    tmp_path, mlflow_client, train, store, create_artifact
):
    durations = []
    for _ in range(2):
        run = mlflow_client.create_run("0")
        callbacks = [MlflowLogger(run, mlflow_client, create_artifact), LRScheduler()]
        clf = make_linear_classifier(
            max_epochs=2, schedule="constant", callbacks=callbacks, **{store: tmp_path}
        )
        durations.append(clf.fit(*train).history_[:, "dur"])
        assert get_mlflow_values(mlflow_client, run) == clf.history_[:, "train_loss"]
        assert mlflow_client.get_run(run.info.run_id).info.status == "FINISHED"
        assert len(mlflow_client.list_artifacts(run.info.run_id)) == 4 * create_artifact
    assert (durations[0] != durations[1]) == (store == "memory" and create_artifact)


def test_memory_does_not_skip_a_custom_callback(tmp_path, train):
    for _ in range(2):
        recorder = BatchRecorder()
        make_linear_classifier(
            max_epochs=2, batch_size=44, memory=tmp_path, callbacks=[recorder]
        ).fit(*train)
        assert len(recorder.train_) == 4
