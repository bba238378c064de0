"""`pdcluster trace`: where one request's time went, or that of the slowest or the failed ones."""

import json
import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Annotated, Any

import typer
from pydantic.alias_generators import to_camel
from rich.console import RenderableType
from rich.text import Text

from pd_admin.fleet import FleetView
from pd_admin.phases import Span, spans_of, totals
from pd_admin.timeline import (
    TimelineView,
    failed_path,
    last_failures,
    meant_by,
    request_path,
    slowest_path,
)
from pd_operator.cli.display import Format, Output, duration, open_console, plain, table
from pd_operator.cli.errors import TargetError
from pd_operator.cli.target import (
    AdminPort,
    Context,
    Host,
    Kubeconfig,
    Namespace,
    Target,
    connect,
)

_BAR_CELLS = 20
_ALL_KEPT = 2000
_STYLES = {"queue": "bright_black", "prefill": "magenta", "handoff": "yellow", "decode": "cyan"}


def trace(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[NAME] REQUEST_ID",
            help="A PDCluster, unless the fleet is local, and a request's id or its trace's.",
        ),
    ] = None,
    slowest: Annotated[
        int | None,
        typer.Option(min=1, max=100, metavar="N", help="The N slowest recent requests instead."),
    ] = None,
    failed: Annotated[
        int | None,
        typer.Option(min=1, max=100, metavar="N", help="The last N requests that failed instead."),
    ] = None,
    output: Output = Format.TEXT,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
    host: Host = "127.0.0.1",
    admin_port: AdminPort = 8001,
) -> None:
    """Show where a request's time went, from the queue to its last token.

    \b
    Examples:
      pdcluster trace REQUEST_ID
      pdcluster trace --slowest 3
      pdcluster trace --failed 3
      pdcluster trace chat REQUEST_ID -n serving
    """
    names = list(words or ())
    request_id = names.pop() if names and not (slowest or failed) else ""
    if len(names) > 1 or sum(map(bool, (request_id, slowest, failed))) != 1:
        choice = "one of REQUEST_ID, --slowest N and --failed N"
        raise typer.BadParameter(f"give {choice}, after at most one NAME")
    with connect(
        names[0] if names else None,
        namespace=namespace,
        context=context,
        kubeconfig=kubeconfig,
        host=host,
        admin_port=admin_port,
    ) as target:
        # This checks that the port is a coordinator's. Otherwise a 404 from some other server would
        # be reported as an unknown request.
        fleets = target.fleets().values()
        if request_id:
            timelines = [_one(target, request_id)]
        elif slowest:
            timelines = _slowest(target, slowest)
        else:
            timelines = _failed(target, failed or 0, fleets)
        if target.silent and not request_id:
            typer.echo(f"warning: no answer from {', '.join(target.silent)}", err=True)
    if output is Format.JSON:
        documents = list(map(_document, timelines))
        print(json.dumps(documents[0] if request_id else documents, indent=2))
    else:
        console = open_console()
        for timeline in timelines:
            for line in (*_draw(timeline), ""):
                console.print(line)
        if not timelines:
            console.print("No recent request has failed." if failed else "No requests yet.")


def _views(answers: list[Any]) -> list[TimelineView]:
    views = map(TimelineView.model_validate, answers)
    return sorted(views, key=lambda timeline: -timeline.ended_at)


def _one(target: Target, request_id: str) -> TimelineView:
    if found := meant_by(request_id, _views(target.ask(request_path(request_id)))):
        return found
    unasked = f", and {', '.join(target.silent)} did not answer" if target.silent else ""
    raise TargetError(
        f"no request {request_id!r}: a coordinator keeps only its most recent requests{unasked}"
    )


def _slowest(target: Target, count: int) -> list[TimelineView]:
    timelines = _views([each for answer in target.ask(slowest_path(count)) for each in answer])
    return sorted(timelines, key=lambda timeline: -timeline.seconds)[:count]


def _failed(target: Target, count: int, fleets: Iterable[FleetView]) -> list[TimelineView]:
    """A coordinator of release 0.1.0, which reports no load, lists its requests only by duration."""
    is_old = any(fleet.load is None for fleet in fleets)
    path = slowest_path(_ALL_KEPT) if is_old else failed_path(count)
    timelines = _views([each for answer in target.ask(path) for each in answer])
    return last_failures([timeline for timeline in timelines if timeline.has_failed], count)


def _document(timeline: TimelineView) -> dict[str, Any]:
    spans = spans_of(timeline)
    shown = [{to_camel(key): value for key, value in asdict(span).items()} for span in spans]
    return timeline.model_dump() | {"spans": shown, "totals": totals(spans)}


def _draw(timeline: TimelineView) -> Iterator[RenderableType]:
    code = timeline.code or "running"
    yield Text("  ").join(
        [
            plain(timeline.id, "bold"),
            plain(code, {"ok": "green", "running": "yellow", "cancelled": ""}.get(code, "red")),
            plain(
                f"{duration(timeline.seconds)} from "
                f"{time.strftime('%H:%M:%S', time.localtime(timeline.started_at))}, "
                f"{timeline.prompt_tokens} tokens in, {timeline.completion_tokens} out"
            ),
        ]
    )
    known = {
        "caller's id": timeline.caller_id,
        "trace": timeline.trace_id,
        "tenant": timeline.tenant,
    }
    if named := [
        f"{label} {text}" for label, text in known.items() if text not in (None, "default")
    ]:
        yield plain(", ".join(named))
    if not (spans := spans_of(timeline)):
        yield "It did not reach the queue."
        return
    sums = (
        plain(f"{name} {duration(time_)}", _STYLES[name]) for name, time_ in totals(spans).items()
    )
    yield Text(", ").join(sums)
    several = any(span.choice for span in spans)
    made = table("AT", "PHASE", "LASTED", "", "WORKER", "ENDED")
    for span in spans:
        name = (
            span.phase + f" (retry {span.retry})" * bool(span.retry) + f" [{span.choice}]" * several
        )
        made.add_row(
            duration(span.start),
            plain(name),
            duration(span.seconds),
            _bar(span, timeline.seconds),
            plain(span.worker or ""),
            plain(
                ": ".join(filter(None, (span.ended_by, span.detail))), "red" if span.error else ""
            ),
        )
    yield made


def _bar(span: Span, total_seconds: float) -> Text:
    if total_seconds <= 0:
        return Text()
    start = min(round(span.start / total_seconds * _BAR_CELLS), _BAR_CELLS - 1)
    cells = min(round(span.seconds / total_seconds * _BAR_CELLS), _BAR_CELLS - start)
    return Text(" " * start + ("█" * cells or "▏"), _STYLES[span.phase], no_wrap=True)
