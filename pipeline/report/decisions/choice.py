"""Chooses which file to ship on which runtime, from a sweep over runtimes.

The files of jobs that differ only in their runtime are scored and timed together in one extra run,
called a comparison. The first float model of that run is the baseline for all the files.
"""

from __future__ import annotations

import math
from dataclasses import replace

from pipeline.core.results import Measurement, Row
from pipeline.report.decisions.candidates import candidates_of, evidence, file_of
from pipeline.report.decisions.figures import SAME_SPEED, first, in_leading_order, scores
from pipeline.report.decisions.gates import broken_limit
from pipeline.report.store.manifest import DECISIONS, Choice, JobRecord, Pick, swept_keys
from pipeline.report.store.report import COMPARISONS_FOLDER, JOBS_FOLDER, Report

NAMING_KEYS, _CASE = ("runtime", "runtime.name"), ("batch_size", "threads", "device")
_COMMON = ("common_speedup", "common_speedup_low", "common_speedup_high")
_COLUMNS = ("model", "decision", "file", "file_bytes", "median_ms", "min_ms", "speedup", *_COMMON)


def _is_runtime(key: str) -> bool:
    return key.partition(".")[0] == "runtime"


def alike_jobs(sweep: Report) -> list[list[JobRecord]]:
    """The jobs of each comparison. Empty if the runtime is not swept, or nothing is timed."""
    records, groups = sweep.job_records(), dict[str, list[JobRecord]]()
    keys = swept_keys(records)
    if any(map(_is_runtime, keys)) and any(timing_stage(it) for it in sweep.jobs.values()):
        for it in records:
            others = [it.settings.get(key) for key in keys if not _is_runtime(key)]
            groups.setdefault(repr(others), []).append(it)
    return list(groups.values())


def timing_stage(run: Report) -> str | None:
    return next((stage for stage, kind in run.manifest.kinds.items() if kind == "latency"), None)


def deployed_files(job: Report | None) -> dict[str, str]:
    """The runtime files that the job timed, by model. Torch models do not depend on the runtime."""
    if job is None or job.manifest.status != "ok" or not (stage := timing_stage(job)):
        return {}
    timed = job.models_read_by(stage) if job.manifest.stages[stage].succeeded else []
    own = (it for it in timed if (facts := job.model(it)) and facts.is_deployed)
    return {it: file for it in own if (file := file_of(job, it))}


def entry_id(job: int, model: str) -> str:
    """The stage id that a job's model has in a comparison."""
    return f"job{job}_{model}"


def leading_scores(run: Report) -> list[Measurement]:
    """The task's score, and the main figure that compares a model with the baseline."""
    own = in_leading_order(it for each in scores(run).values() for it in each.main).values()
    return [*{it.relative: it for it in reversed(own)}.values()][::-1]


def contenders(sweep: Report, number: int) -> list[Row]:
    """A row for each model of a comparison, and a row for each job that gave no model."""
    keys, rows = list(filter(_is_runtime, swept_keys(sweep.job_records()))), list[Row]()
    run = sweep.comparisons.get(number)
    for record in alike_jobs(sweep)[number]:
        job = sweep.jobs.get(record.number)
        head: Row = {"comparison": number, "job": record.number, "status": record.status}
        head["runtime"] = " ".join(record.settings.get(key, "") for key in keys)
        options = [f" {record.settings.get(it)}" for it in keys if it not in NAMING_KEYS]
        head |= dict.fromkeys((*_COLUMNS, "noise", "reason"))
        if not (job and (files := deployed_files(job))):
            status = "skipped" if record.status == "ok" else record.status
            rows.append(head | {"status": status, "reason": record.reason or "it saved no model"})
            continue
        for model, file in files.items():
            place = "" if job.is_given(model) else f"{JOBS_FOLDER}/{record.number}/"
            row = _figures(run, job, record.number, model) if run and not run.first_problem else {}
            if "runtime" in row:  # a file can name another runtime than its job's
                row["runtime"] += "".join(options)
            rows.append(head | {"model": model, "file": place + file} | row)
    return rows


def _figures(run: Report, job: Report, number: int, model: str) -> Row:
    name, stage = entry_id(number, model), timing_stage(run) or ""
    tables = run.results[stage].tables if stage in run.results else {}
    quality, size = scores(run).get(name), first(run, "size", name)
    row: Row = {it.name: quality and quality.value(it.name) for it in leading_scores(run)}
    row["file_bytes"] = size and size.value("file_bytes")
    row["decision"], row["reason"] = _decision(run, name, job, model)
    timings = tables.get("timings", [])
    # Use only the first batch size and thread count, and only timings on the baseline's device.
    case = [[it[key] for key in _CASE] for it in timings]
    own = (it for it, at in zip(timings, case, strict=True) if at == case[0])
    if (timing := next((it for it in own if it["model"] == name), None)) is None:
        why = (it["reason"] for it in tables.get("not_timed", ()) if it["model"] == name)
        return row | {"reason": next(why, row["reason"] or "it was not timed with the baseline")}
    row |= {key: timing[key] for key in ("runtime", *_CASE, "median_ms", "min_ms", "noise")}
    row["is_baseline"] = not (timing["reference"] or timing["common_reference"])
    if run.manifest.stages[stage].alone is False:
        row["noise"] = "another run worked on this host"
    if str(timing["reference"]).startswith(entry_id(number, "")):
        row["speedup"] = timing["speedup"]
    prefix = "" if timing["common_reference"] else "common_"  # with one runtime there is no other
    return row | {key: timing[key.removeprefix(prefix)] for key in _COMMON}


def _decision(run: Report, name: str, job: Report, model: str) -> tuple[str, str | None]:
    """The worst of three: the job's decision, the scores against the baseline, and the limits."""
    found = evidence(run, name)
    held = replace(run, manifest=run.manifest.model_copy(update={"gates": job.manifest.gates}))
    against: list[tuple[str, str]] = [(it.decision, it.reason) for it in found.objections]
    against += [("check", it.message) for it in found.findings]
    if gate := broken_limit(held, name):
        against.append(("reject", f"it fails a limit: {gate.message}"))
    own = scores(run).get(name)
    if found.quality is None and not (own and own.reference == name and not run.is_quantized(name)):
        against.append(("check", "its quality was not measured against a float model"))
    against += [(it.decision, it.reason) for it in candidates_of(job) if it.model == model]
    decision, reason = max(against, key=lambda it: DECISIONS.index(it[0]), default=("ship", None))
    return decision, None if decision == "ship" else reason


def choose(sweep: Report) -> list[Choice]:
    keys, choices = swept_keys(sweep.job_records()), []
    for number, records in enumerate(alike_jobs(sweep)):
        run = sweep.comparisons.get(number)
        host = run.manifest.environment.get("host") if run else None
        where = "this machine" if host == sweep.manifest.environment.get("host") else host
        best, noise, reason = _fastest(contenders(sweep, number), run, where)
        choices.append(
            Choice(
                settings={k: records[0].settings.get(k) for k in keys if not _is_runtime(k)},
                jobs=[it.number for it in records],
                comparison=f"{COMPARISONS_FOLDER}/{number}" if run else None,
                host=host,
                ship=[Pick.model_validate(it) for it in best],
                noise=noise,
                reason=reason,
            )
        )
    return choices


def _fastest(
    rows: list[Row], run: Report | None, host: str | None
) -> tuple[list[Row], str | None, str]:
    """Returns the fastest rows that can ship, any noise in their timing, and a sentence on both.

    A row ties with the fastest unless it was shown to be slower. The smallest of those comes first.
    """
    timed = [it for it in rows if it["median_ms"]]
    fit = sorted((it for it in timed if it["decision"] == "ship"), key=lambda it: it["median_ms"])
    if not fit:  # as when the comparison has a problem
        problem = (run and run.first_problem) or "no model that was timed has the decision `ship`"
        return [], None, f"No choice: {problem}."
    if not all(it["is_baseline"] or it["common_speedup_low"] for it in fit):
        return [], None, "No choice: too few calls were timed."
    best, baseline = fit[0], next((it for it in timed if it["is_baseline"]), timed[0])
    # Noise only adds time, so it does not matter for a model whose fastest call is slower too.
    close = [baseline, *(it for it in fit if it["min_ms"] <= best["median_ms"] / SAME_SPEED)]
    noise = next((it["noise"] for it in close if it["noise"]), None)
    times = ("median_ms", "min_ms") if noise else ("median_ms",)  # noise spares the minimum
    tied: dict[str, Row] = {}
    for it in fit:
        is_near = any(best[key] >= SAME_SPEED * it[key] for key in times)
        if is_near or (it["common_speedup_high"] or 1) >= (best["common_speedup_low"] or 1):
            tied.setdefault(f"{it['file']} on {it['runtime']}", it)
    pick, *others = sorted(tied.values(), key=lambda it: it["file_bytes"] or math.inf)
    text = f"On {host}, at batch {best['batch_size']}, ship {pick['file']} on {pick['runtime']}: "
    if others:
        text += "it is the smallest of the fastest models that can ship. Its speed was not shown "
        text += f"to differ from that of {' or '.join(map(_named, others))}"
    elif best is baseline:
        text += "no other model that can ship was shown to be faster"
    elif noise:
        text += "both its median time and its fastest call are ahead"
    else:
        ratio, low, high = (best[key] for key in _COMMON)
        text += f"{ratio:.2f}× the speed of {_named(baseline)} (95%: {low:.2f} to {high:.2f})"
    for it in timed:
        if it["decision"] == "check" and it["median_ms"] < SAME_SPEED * best["median_ms"]:
            text += f"; {_named(it)} took less time, but needs a check"
    left = dict.fromkeys(it["runtime"] for it in rows if not it["median_ms"])
    text += f". Not compared: {', '.join(left)}" * bool(left)
    text += f". This is not certain, since {noise}" * bool(noise)
    return [pick, *others], noise, f"{text}."


def _named(row: Row) -> str:
    return f"{row['model']} on {row['runtime']}"
