"""`pdcluster trace`: where one request's time went, or the slowest requests'."""

import json
import time
from typing import Annotated

import typer
from rich.console import Group, RenderableType
from rich.text import Text

from pd_admin.timeline import TimelineView, request_path, slowest_path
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
from pd_operator.presentation.timeline import TimelineStep, steps_of

_BAR_CELLS = 20
_STYLES = {"queue": "bright_black", "prefill": "magenta", "handoff": "yellow", "decode": "cyan"}


def trace(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[NAME] REQUEST_ID",
            help="A PDCluster, unless the fleet is local, and an answer's x-request-id.",
        ),
    ] = None,
    slowest: Annotated[
        int | None,
        typer.Option(min=1, max=100, metavar="N", help="The N slowest recent requests instead."),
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
      pdcluster trace chat REQUEST_ID -n serving
    """
    names = list(words or ())
    request_id = names.pop() if names and slowest is None else ""
    if len(names) > 1 or not (request_id or slowest):
        raise typer.BadParameter("give either a REQUEST_ID or --slowest N, after at most one NAME")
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
        target.fleets()
        timelines = _slowest(target, slowest) if slowest else [_one(target, request_id)]
    if output is Format.JSON:
        documents = [timeline.model_dump() for timeline in timelines]
        print(json.dumps(documents if slowest else documents[0], indent=2))
    else:
        console = open_console()
        for timeline in timelines:
            console.print(_draw(timeline))
        if not timelines:
            console.print("No requests yet.")


def _one(target: Target, request_id: str) -> TimelineView:
    if answers := target.ask(request_path(request_id)):
        return TimelineView.model_validate(answers[0])
    unasked = f", and {', '.join(target.silent)} did not answer" if target.silent else ""
    raise TargetError(
        f"no request {request_id!r}: a coordinator keeps only its most recent requests{unasked}"
    )


def _slowest(target: Target, count: int) -> list[TimelineView]:
    answers = target.ask(slowest_path(count))
    timelines = [TimelineView.model_validate(each) for answer in answers for each in answer]
    return sorted(timelines, key=lambda timeline: -timeline.seconds)[:count]


def _draw(timeline: TimelineView) -> RenderableType:
    code = timeline.code or "running"
    heading = Text("  ").join(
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
    steps = steps_of(timeline)
    if not steps:
        return Group(heading, "It was answered before it reached the queue.", "")
    several = any(step.choice for step in steps)
    made = table("AT", "EVENT", "LASTED", "", "WORKER", "DETAIL")
    for step in steps:
        made.add_row(
            duration(step.seconds),
            plain(f"{step.event} [{step.choice}]" if several else step.event),
            duration(step.lasted) if step.phase else "",
            _bar(step, timeline.seconds),
            plain(step.worker or ""),
            plain(step.detail or ""),
        )
    return Group(heading, made, "")


def _bar(step: TimelineStep, total_seconds: float) -> Text:
    if step.phase is None or total_seconds <= 0:
        return Text()
    start = min(round(step.seconds / total_seconds * _BAR_CELLS), _BAR_CELLS - 1)
    cells = min(round(step.lasted / total_seconds * _BAR_CELLS), _BAR_CELLS - start)
    return Text(" " * start + ("█" * cells or "▏"), _STYLES[step.phase], no_wrap=True)
