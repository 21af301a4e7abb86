"""Imports files in the test's own process, which is much faster than the command."""

from contextlib import closing
from dataclasses import replace

from streamgenre import Options, load_model
from streamgenre.excerpts.store import ExcerptStore
from streamgenre.history.import_writer import ImportWriter
from streamgenre.history.staging import get_staging_source
from streamgenre.importer.batch_writer import BatchWriter
from streamgenre.importer.batches import Batch, CoveredIntervals
from streamgenre.importer.replacer import Replacer
from streamgenre.importer.settings import ImportSettings
from streamgenre.importer.workers import _BatchWorker


def _label_files(files, settings):
    return _BatchWorker(settings, CoveredIntervals([]), lambda _: None).label_batch(Batch(files, []), prefetch=False)


def import_files(state_dir, files, segment_s=10, save_excerpts=True):
    """Import the TimestampedFiles as the source `a`, in segments of `segment_s`."""
    settings = ImportSettings("a", state_dir, None, Options(fixed_segment_s=segment_s), save_excerpts)
    with closing(ImportWriter(state_dir)) as history:
        history.add_model(load_model())
        BatchWriter(history, ExcerptStore(state_dir)).add_result(_label_files(files, settings))


def replace_files(state_dir, files, segment_s=10):
    settings = ImportSettings("a", state_dir, None, Options(fixed_segment_s=segment_s))
    with closing(ImportWriter(state_dir)) as history:
        replacer = Replacer(history, settings, files)
        replacer.add_result(_label_files(files, replace(settings, source=get_staging_source("a"))))
        return replacer.commit()
