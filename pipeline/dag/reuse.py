"""Runs a stage for the runner, or takes its model from the cache.

A problem with the cache is noted in the stage's record, and never fails the stage.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from pipeline.cache.entry import DamagedEntryError, Record
from pipeline.cache.files import NoFingerprintError, text_sha256
from pipeline.cache.software import Software
from pipeline.cache.store import DEFAULT_FOLDER, Store
from pipeline.core import progress, scratch
from pipeline.core.errors import describe, with_home
from pipeline.core.redaction import redacted
from pipeline.core.results import Result
from pipeline.dag.check import Experiment
from pipeline.dag.host_lock import patience
from pipeline.report.store.manifest import StageRecord
from pipeline.stages.base import Context, Outcome, Product
from pipeline.stages.making import Maker

if TYPE_CHECKING:
    from pipeline.cache.samples import Samples
    from pipeline.models.base import Model

_LOG = logging.getLogger(__name__)
_GB = 10**9


class Reuse:
    def __init__(self, experiment: Experiment, say: Callable[[str], None]) -> None:
        settings = experiment.settings
        folder = settings.cache_dir or Path(settings.output_root) / DEFAULT_FOLDER
        self._experiment = experiment
        self._say = say
        self._store = Store(with_home(folder).absolute())
        self._limit_bytes = settings.cache_limit_gb * _GB
        makes_models = any(isinstance(stage, Maker) for stage in experiment.stages.values())
        self._software = Software() if settings.cache and makes_models else None
        self._samples: dict[str, Samples] = {}
        # Maps a model's content hash to a hash that stays the same after saving and loading.
        self._names: dict[str, str] = {}

    def outcome(self, context: Context, record: StageRecord) -> Outcome:
        stage = self._experiment.stages[context.stage_id]
        if self._software and isinstance(stage, Maker) and not stage.passes_through(context):
            outcome = self._reused_or_made(stage, context, record)
        else:
            outcome = stage.run(context)
        if self._software and outcome.samples is not None:
            self._samples[context.stage_id] = outcome.samples
        self._let_go_of_samples(context.stage_id)
        return outcome

    def _let_go_of_samples(self, ended: str) -> None:
        """The runner frees data after its last reader, so it must not be held here for longer."""
        ids, needs = list(self._experiment.stages), self._experiment.needs
        wanted = {need for later in ids[ids.index(ended) + 1 :] for need in needs[later]}
        self._samples = {key: held for key, held in self._samples.items() if key in wanted}

    def _reused_or_made(self, stage: Maker, context: Context, record: StageRecord) -> Outcome:
        profiler = self._experiment.profiler
        if profiler is not None and profiler.covers(context.stage_id, stage):
            record.cache_reason = "not cached: this stage is being profiled"
            return stage.run(context)
        if reason := stage.why_not_cached(context):
            record.cache_reason = f"not cached: {reason}"
            return stage.run(context)
        draft = outcome = None
        with ExitStack() as claimed:
            try:
                _seed(context)
                code = self._code(stage, context)  # first, since a first call may change a module
                inputs = self._inputs(stage, context)
                key = record.cache_key = text_sha256(code + inputs)
                if (outcome := self._stored(key, stage, context, None)) is None:
                    claim = self._store.claim(key)
                    claimed.callback(claim.release)
                    claim.take(patience(), lambda text: self._say(f"{context.stage_id}: {text}"))
                    draft, outcome = claim.draft, self._stored(key, stage, context, record)
            except Exception as error:
                self._note(record, error)
            if outcome is not None:
                record.status = "cached"
                return outcome
            _seed(context)  # computing the key ran the user's code, which may draw random numbers
            outcome = stage.run(context)
            try:
                if draft is not None:
                    if self._inputs(stage, context) != inputs:
                        raise NoFingerprintError("its model changed while it ran")
                    self._keep(draft, key, stage, context, outcome)
            except Exception as error:
                self._note(record, error)
            return outcome

    def _code(self, stage: Maker, context: Context) -> str:
        from pipeline.cache.keys import user_code_sha256

        data = context.values.get(getattr(stage, "data", ""))
        return user_code_sha256(context.values[stage.model], data, stage.ingredients(context))

    def _inputs(self, stage: Maker, context: Context) -> str:
        """Hashes the stage's inputs as they are now, since a user's stage may change a model."""
        from pipeline.cache.digests import sha256
        from pipeline.cache.keys import content_sha256

        assert self._software is not None
        content = content_sha256(context.values[stage.model])
        edges = (getattr(stage, it) for it, given in stage.takes.items() if given is Product.DATA)
        facts = [it and self._samples[it].facts(stage.reads_all_samples) for it in edges]
        own = stage.ingredients(context), context.stage_id, context.seed
        return sha256([self._names.get(content, content), *own, *facts, self._software.facts()])

    def _name(self, model: Model, key: str) -> None:
        """Records a stable hash. It includes the weights, since a rebuilt model may differ."""
        from pipeline.cache.digests import sha256
        from pipeline.cache.keys import content_sha256

        if model.form == "graph":  # a file reads back as it was written
            weights = sorted((name, it.values) for name, it in model.weights().items())
            self._names[content_sha256(model)] = sha256([key, weights])

    def _stored(
        self, key: str, stage: Maker, context: Context, record: StageRecord | None
    ) -> Outcome | None:
        """The cached outcome, if any. A damaged entry is removed only when `record` is given, which
        means that we hold the claim. Before that, another run may be replacing the entry."""
        if not self._store.has(key):
            return None
        from pipeline.cache import saved_models

        progress.announce("reading from the cache")
        folder = Path(self._copies.name, context.stage_id)
        try:
            entry = self._store.entry(key)
            entry.copy_to(folder)
            model = saved_models.read(folder, entry.record.model, context.values[stage.model])
        except Exception as error:
            if isinstance(error, OSError | MemoryError):  # the entry itself may be sound
                raise
            if record is not None and self._store.has(key):  # else it was only evicted
                _LOG.exception("the cache entry %s is damaged", key)
                cause = str(error) if isinstance(error, DamagedEntryError) else describe(error)
                record.cache_reason = f"its cache entry was damaged: {cause}"
                self._store.remove(key)
            return None
        self._store.mark_used(key)
        with suppress(OSError):
            self._store.trim(self._limit_bytes)
        self._name(model, key)
        result = Result.model_validate(entry.record.result)
        result.summary |= stage.file_summary(model, context, folder / entry.record.model["file"])
        return Outcome(result, model)

    @cached_property
    def _copies(self) -> TemporaryDirectory[str]:
        """A folder for copies of entries. A large model reads its files even after eviction."""
        return scratch.folder()

    def _keep(self, draft: Path, key: str, stage: Maker, context: Context, made: Outcome) -> None:
        from pipeline.cache import saved_models

        self._name(made.value, key)
        limit = self._limit_bytes
        too_large = NoFingerprintError(f"it is larger than cache_limit_gb ({limit / _GB:g})")
        if made.value.size_bytes() > limit:
            raise too_large
        progress.announce("storing in the cache")
        model = saved_models.write(made.value, context.values[stage.model], draft)
        result = redacted(made.result.model_dump(mode="json"))
        record = Record(
            key=key, stage=context.stage_id, kind=stage.kind, result=result, model=model
        )
        if not self._store.commit(draft, record, limit):
            raise too_large

    def _note(self, record: StageRecord, error: Exception) -> None:
        if isinstance(error, NoFingerprintError):
            cause = str(error)
        else:
            _LOG.exception("the cache failed")
            detail = (error.strerror if isinstance(error, OSError) else None) or describe(error)
            cause = f"cannot use the cache in {self._store.folder}: {detail}"
        record.cache_reason = "; ".join(filter(None, [record.cache_reason, f"not cached: {cause}"]))


def _seed(context: Context) -> None:
    from pipeline.stages.seeding import seed_everything, stage_seed

    seed_everything(stage_seed(context.seed, context.stage_id))
