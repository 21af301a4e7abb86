"""Runs feature extraction, the classifiers and the segmenter on whole seconds of one stream or a batch of streams."""

from collections import deque
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from streamgenre.arrays import Floats
from streamgenre.dsp.contours import compute_contours
from streamgenre.dsp.dead_air import Anomaly, AnomalyDetector
from streamgenre.dsp.features import BATCH_S, ExtractedFeatures, FeatureExtractor, Features
from streamgenre.dsp.fingerprint import Fingerprinter
from streamgenre.dsp.moments import Moments, TextureWindow
from streamgenre.dsp.spectrum import compute_mean_spectra
from streamgenre.events import KINDS, Change, Segment, Window
from streamgenre.model.model import GenrePrediction, Model
from streamgenre.model.segmentation import SongBoundaryModel
from streamgenre.pipeline.boundaries import CERTAIN_NOISE_EVIDENCE, MUSIC, compute_kind_evidence
from streamgenre.pipeline.dead_air import DeadAirTracker
from streamgenre.pipeline.options import Options
from streamgenre.pipeline.patches import PatchScheduler
from streamgenre.pipeline.segment_buffer import SecondFeatures
from streamgenre.pipeline.segmenter import Segmenter
from streamgenre.pipeline.song_features import append_details

AudioEvent = Window | Change | Segment
"""An event that is derived from the audio, and has a position in it."""
NON_MUSIC_CAUSES = ("hiss", "hum")


class _Measurements(NamedTuple):
    """The signal measurements for one stream's next seconds, which are the classifiers' input."""

    extracted: ExtractedFeatures
    mean_spectra: Floats
    anomalies: list[Anomaly | None]
    kind_windows: Moments
    texture_windows: Moments | None


class _ClassifiedSecond(NamedTuple):
    """The kind evidence and the boundary embedding of one second."""

    evidence: list[float]
    embedding: Floats


class StreamAnalyzer:
    """Analyses one continuous run of audio. Times are whole seconds from its start."""

    def __init__(self, model: Model, options: Options, windows: bool) -> None:
        window_s = options.window_s or model.window_s
        self.model = model
        self.elapsed_s = 0
        self.fingerprinter: Fingerprinter | None = None
        self.extractor = FeatureExtractor(model.features, options.silence_db)
        self._anomaly_detector = AnomalyDetector()
        self.dead_air = DeadAirTracker(options.dead_air_s)
        self._patches = PatchScheduler(model.features)
        self._kind_window = TextureWindow(model.segmentation.kind_window_s)
        self._texture_window = TextureWindow(window_s) if windows else None
        self._window_evidence: deque[list[float]] = deque(maxlen=window_s)
        self.segmenter = Segmenter(model, options, self.dead_air, self._patches)

    def measure_seconds(self, seconds: Floats, extracted: ExtractedFeatures) -> _Measurements:
        mean_spectra = compute_mean_spectra(extracted.magnitude)
        return _Measurements(
            extracted,
            mean_spectra,
            self._anomaly_detector.push(seconds, extracted.magnitude, mean_spectra),
            self._kind_window.push(extracted.moments),
            self._texture_window.push(extracted.moments) if self._texture_window else None,
        )

    def process_seconds(
        self,
        measurements: _Measurements,
        classified_seconds: list[_ClassifiedSecond],
        window_predictions: list[GenrePrediction],
        title: str | None,
    ) -> list[AudioEvent]:
        moments, level_db, magnitude = measurements.extracted
        events: list[AudioEvent] = []
        rows = zip(classified_seconds, measurements.anomalies, strict=True)
        for row, ((evidence, embedding), anomaly) in enumerate(rows):
            self.elapsed_s += 1
            audible = bool(moments.seconds[row])
            self.dead_air.push(audible, anomaly)
            is_anomaly = bool(
                audible and anomaly and (anomaly.cause in NON_MUSIC_CAUSES or self.dead_air.confirmed_interval)
            )
            if is_anomaly:
                evidence = CERTAIN_NOISE_EVIDENCE
            if window_predictions:
                events.append(self._build_window(evidence, window_predictions[row], float(level_db[row])))
            mean = moments.mean[row]
            self._patches.push(magnitude[row], mean, audible)
            second = SecondFeatures(audible, mean, moments.variance[row], evidence, title, is_anomaly)
            events += self.segmenter.push(second, embedding)
        self._patches.end_batch()
        return events

    def _build_window(self, evidence: list[float], prediction: GenrePrediction, level_db: float) -> Window:
        self._window_evidence.append(evidence)
        totals = [sum(column) for column in zip(*self._window_evidence, strict=True)]
        kind = totals.index(max(totals))
        genres, scores, _ = prediction if kind == MUSIC else self.model.make_empty_prediction()
        return Window(
            start=self.elapsed_s - len(self._window_evidence),
            end=self.elapsed_s,
            kind=KINDS[kind],
            genres=genres,
            scores=scores,
            level_db=round(level_db, 1),
            dead_air=self.dead_air.cause,
        )


def _classify_seconds(model: Model, batch: Sequence[_Measurements]) -> list[_ClassifiedSecond]:
    moments = Moments.concatenate([measurements.extracted.moments for measurements in batch])
    mean_spectra = np.concatenate([measurements.mean_spectra for measurements in batch])
    kind_prediction = model.segmentation.kind_predictor(
        model.features.compute_texture(Moments.concatenate([measurements.kind_windows for measurements in batch]))
    )
    evidence = compute_kind_evidence(kind_prediction.scores, moments.seconds > 0).tolist()
    embeddings = model.segmentation.boundary_model.compute_embeddings(moments.mean, mean_spectra)
    if isinstance(model.segmentation.boundary_model, SongBoundaryModel):
        contours = np.concatenate([compute_contours(measurements.extracted.magnitude) for measurements in batch])
        embeddings = append_details(embeddings, mean_spectra, contours)
    return list(map(_ClassifiedSecond, evidence, embeddings))


def push_analyzers(streams: Sequence[tuple[StreamAnalyzer, Floats, str | None]]) -> list[list[AudioEvent]]:
    """Process (analyzer, samples, title) for each stream, running the model once. Return each stream's events.

    The analyzers must share one model, and all samples must have the same shape, (seconds, SAMPLE_RATE).
    """
    analyzers, samples, _ = zip(*streams, strict=True)
    model = analyzers[0].model
    extracted = FeatureExtractor.push_batch([analyzer.extractor for analyzer in analyzers], np.array(samples))
    spectra = zip(analyzers, extracted, strict=True)
    Fingerprinter.push_batch(
        [(analyzer.fingerprinter, row.magnitude) for analyzer, row in spectra if analyzer.fingerprinter]
    )
    batch = list(map(StreamAnalyzer.measure_seconds, analyzers, samples, extracted))
    classified_seconds = iter(_classify_seconds(model, batch))
    textures = [measurements.texture_windows for measurements in batch if measurements.texture_windows]
    window_predictions = iter(
        model.predict_genres(model.features.compute_vectors(Moments.concatenate(textures))) if textures else ()
    )
    events = []
    for (analyzer, seconds, title), measurements in zip(streams, batch, strict=True):
        stream_predictions = list(islice(window_predictions, len(seconds))) if measurements.texture_windows else []
        stream_seconds = list(islice(classified_seconds, len(seconds)))
        events.append(analyzer.process_seconds(measurements, stream_seconds, stream_predictions, title))
    return events


class ClipStatistics(NamedTuple):
    """A clip's feature vector is `features.compute_vectors(seconds.merge_rows(), tagger_residual)`."""

    seconds: Moments
    """One row per second."""
    tagger_residual: Floats | None


def compute_clip_statistics(batches: Iterable[Floats], features: Features, silence_db: float) -> ClipStatistics | None:
    """Analyse (seconds, SAMPLE_RATE) `batches` of any size as one segment. Return None if there is no second."""
    extractor = FeatureExtractor(features, silence_db)
    scheduler = PatchScheduler(features)
    batch_moments, residuals, weights_s = [], [], []
    length_s = untagged_s = 0
    for seconds in (batch[start : start + BATCH_S] for batch in batches for start in range(0, len(batch), BATCH_S)):
        moments, _, magnitude = extractor.push(seconds)
        batch_moments.append(moments)
        if features.tagger is None:
            continue
        for spectra, mean, audible in zip(magnitude, moments.mean, moments.seconds > 0, strict=True):
            scheduler.push(spectra, mean, audible)
            length_s += 1
            untagged_s += 1
            if patch := scheduler.run_tagger_if_due(length_s, untagged_s):
                assert patch.residual is not None
                residuals.append(patch.residual)
                weights_s.append(patch.weight_s)
                untagged_s = 0
    if not batch_moments:
        return None
    mean_residual = np.average(residuals, axis=0, weights=weights_s) if residuals else None
    return ClipStatistics(Moments.concatenate(batch_moments), mean_residual)
