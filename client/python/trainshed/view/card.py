"""A job at one moment, as HTML and as plain text.

The HTML has no script, style sheet or outside asset. Its text takes the page's own colour, and its
greys are translucent, so it suits any theme.
"""

from datetime import datetime
from html import escape

from trainshed.records import Attempt, DeviceUse, JobStatus
from trainshed.units import format_duration, format_size
from trainshed.view import chart
from trainshed.view.progress import Progress

_BLUE, _GREEN, _AMBER, _RED, _GREY = "#1f6fc5", "#1f7f4c", "#a85f00", "#cf3535", "#6b7280"
_STATE_COLOURS = {"running": _BLUE, "succeeded": _GREEN, "failed": _RED, "cancelled": _GREY}
_FAINT = "rgba(128,128,128,.25)"
_MUTED = "opacity:.75"
_ROW = "display:flex;flex-wrap:wrap;align-items:center;gap:2px 12px;margin-top:6px"
_FAILURES_SHOWN = 3
_EVIDENCE_SHOWN = 4
_LONGEST_TEXT = 600
_NEARLY_FULL = 0.9


def _text(text: str) -> str:
    shortened = text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "…"
    return escape(shortened.encode(errors="replace").decode())


def _tag(name: str, style: str, content: str) -> str:
    return f'<{name} style="{style}">{content}</{name}>'


def _title(status: JobStatus) -> str:
    return status.name or " ".join(status.command)[:80]


def _elapsed(status: JobStatus, now: datetime) -> str:
    starts = [attempt.start_time for attempt in status.attempts if attempt.start_time]
    start = starts[0] if starts else status.submit_time
    return format_duration(((status.end_time or now) - start).total_seconds()) if start else ""


def _header(status: JobStatus, now: datetime) -> str:
    colour = _STATE_COLOURS.get(status.state, _AMBER)
    pill = f"background:{colour};color:#fff;border-radius:10px;padding:1px 9px;font-weight:600"
    facts = [f"job {status.id}", _elapsed(status, now)]
    if len(status.attempts) > 1:
        facts.insert(1, f"attempt {len(status.attempts)}")
    return _tag(
        "div",
        f"{_ROW};margin-top:0",
        _tag("span", pill, _text(status.state))
        + _tag("span", "font-weight:600;flex:1", _text(_title(status)))
        + _tag("span", _MUTED, _text(" · ".join(facts))),
    )


def _meter(label: str, fraction: float | None, colour: str, words: str) -> str:
    bar = ""
    if fraction is not None:
        filled = f"height:100%;width:{min(1, fraction):.1%};background:{colour}"
        track = f"flex:1;min-width:60px;height:8px;border-radius:4px;background:{_FAINT}"
        bar = _tag("div", f"{track};overflow:hidden", _tag("div", filled, ""))
    name = _tag("span", f"{_MUTED};width:60px", label)
    return _tag("div", _ROW, name + bar + _tag("span", "min-width:45%", _text(words)))


def _counts(progress: Progress) -> str:
    return ", ".join(
        f"{counter} {chart.format_number(progress.counts[counter])}"
        + (f" of {chart.format_number(total)}" if (total := progress.totals.get(counter)) else "")
        for counter in sorted(progress.counts)
    )


def _standing(status: JobStatus, progress: Progress) -> str:
    """The server's figures come from bars too, and are the only ones with a time."""
    if not (known := status.progress):
        return _counts(progress)
    counts = (("epoch", known.epoch, known.total_epochs), ("step", known.step, known.total_steps))
    parts = [
        f"{word} {chart.format_number(count)}"
        + (f" of {chart.format_number(total)}" if total else "")
        for word, count, total in counts
        if count is not None
    ]
    if known.time_left is not None:
        parts.append(f"{format_duration(known.time_left)} left{' in the epoch' * known.epoch_only}")
    return ", ".join(parts)


def _fraction(status: JobStatus, progress: Progress) -> float | None:
    known = status.progress
    if progress.totals or not known:
        return progress.fraction()
    # A bar may count within the epoch, so the epochs say more.
    counts = ((known.epoch, known.total_epochs), (known.step, known.total_steps))
    return next(
        (max(0, count / total) for count, total in counts if count is not None and total), None
    )


def _gauge(label: str, use: DeviceUse, ended: bool, ran_out: bool) -> str:
    budget, peak = use.budget_bytes, use.peak_bytes
    if not budget:
        return ""
    used = peak if ended else use.used_bytes
    kind = "cap" if use.budget_source in ("declared", "planned") else "budget"
    words = f"{format_size(used)} of a {format_size(budget)} {kind}"
    words = f"peak {words}" if ended else f"{words}, peak {format_size(max(peak, used))}"
    colour = _AMBER if used > _NEARLY_FULL * budget else _GREEN
    return _meter(label, used / budget, _RED if ran_out else colour, words)


def _memory(attempt: Attempt) -> str:
    host = DeviceUse(
        id="host",
        kind="host",
        budget_bytes=attempt.host_budget_bytes,
        budget_source=attempt.host_budget_source,
        used_bytes=attempt.host_bytes,
        peak_bytes=attempt.peak_host_bytes,
    )
    gauges = [_gauge("memory", host, attempt.ended, attempt.cause == "host_oom")]
    # Numbered as the job sees them.
    for index, gpu in enumerate(attempt.devices):
        label = f"GPU {index}" if len(attempt.devices) > 1 else "GPU"
        gauges.append(_gauge(label, gpu, attempt.ended, attempt.cause == "device_oom"))
    return "".join(gauges)


def _latest(progress: Progress) -> str:
    colours = dict(zip(progress.curves, chart.COLOURS, strict=False))
    items = []
    for name in {**progress.curves, **progress.latest}:
        swatch = _tag("span", f"color:{colours[name]}", "● ") if name in colours else ""
        value = chart.format_number(progress.latest[name]) if name in progress.latest else ""
        label = _tag("span", _MUTED, _text(name[:40]))
        items.append(f"<span>{swatch}{label} {_tag('span', 'font-weight:600', value)}</span>")
    return _tag("div", _ROW, "".join(items)) if items else ""


def _note(colour: str, content: str) -> str:
    return _tag("div", f"margin-top:8px;padding:1px 10px;border-left:3px solid {colour}", content)


def _failure(attempt: Attempt, is_final: bool) -> str:
    heading = _tag("span", "font-weight:600", _text(f"attempt {attempt.number}, {attempt.cause}:"))
    lines = [f"<div>{heading} {_text(attempt.summary)}</div>"]
    if is_final:
        lines.append(f"<div>{_text(attempt.advice)}</div>")
        code = f"font:12px/1.4 monospace;white-space:pre-wrap;{_MUTED}"
        lines += [_tag("div", code, _text(line)) for line in attempt.evidence[:_EVIDENCE_SHOWN]]
    lines.append(_tag("div", _MUTED, _text(attempt.recovery)))
    return _note(_RED if is_final else _AMBER, "".join(lines))


def _diagnosis(status: JobStatus) -> str:
    failures = [a for a in status.attempts if a.ended and a.cause not in ("none", "cancelled")]
    notes = [
        _failure(attempt, status.state == "failed" and attempt is status.last_attempt)
        for attempt in failures[-_FAILURES_SHOWN:]
    ]
    if status.state == "cancelled" or (status.state == "failed" and not failures):
        notes.append(_note(_STATE_COLOURS[status.state], _text(status.summary)))
    return "".join(notes)


def render_html(status: JobStatus, progress: Progress, now: datetime, problem: str = "") -> str:
    """`problem` is why the view cannot be kept up to date."""
    parts = [_header(status, now)]
    parts += [_note(_AMBER, _text(words)) for words in (problem, status.wait_reason) if words]
    if standing := _standing(status, progress):
        parts.append(_meter("progress", _fraction(status, progress), _BLUE, standing))
    if status.last_attempt and status.state != "queued":
        parts.append(_memory(status.last_attempt))
        if placement := status.last_attempt.placement:
            parts.append(_note(_AMBER, _text(placement)))
    curves = [curve.points() for curve in progress.curves.values()]
    parts += [
        _latest(progress),
        chart.draw(curves, progress.axis, progress.span),
        _diagnosis(status),
    ]
    style = (
        f"box-sizing:border-box;max-width:640px;padding:10px 14px;border:1px solid {_FAINT};"
        "border-radius:8px;font:13px/1.45 system-ui,sans-serif;overflow-wrap:anywhere"
    )
    # The other two classes keep MathJax from reading dollar signs in a user's text.
    classes = "trainshed-job tex2jax_ignore mathjax_ignore"
    return f'<div class="{classes}" style="{style}">{"".join(parts)}</div>'


def render_text(status: JobStatus, progress: Progress, problem: str = "") -> str:
    latest = [f"{name} {chart.format_number(value)}" for name, value in progress.latest.items()]
    details = (
        problem,
        status.wait_reason,
        _standing(status, progress),
        ", ".join(latest),
        status.summary,
    )
    line = "; ".join(
        [f"job {status.id} ({_title(status)}): {status.state}", *filter(None, details)]
    )
    return line.encode(errors="replace").decode()
