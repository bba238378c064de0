"""`pdcluster bench`: measures any OpenAI-compatible server under a seeded load."""

import asyncio
import json
import math
import re
import sys
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from pd_operator.cli.errors import exit_with_error
from pd_operator.cli.target import (
    AdminPort,
    ApiKey,
    Context,
    Host,
    Kubeconfig,
    Name,
    Namespace,
    Port,
    connect,
)
from pd_operator.loadgen.errors import RunError
from pd_operator.loadgen.workload import Form, Recorded, Workload

if TYPE_CHECKING:
    from pd_operator.bench.loads import Level
    from pd_operator.bench.summary import Latencies, Summary
    from pd_operator.loadgen.client import Answer

_LOAD, _TRACE, _REPORT = "Load", "Trace", "Report"
_REQUESTS, _PROMPT_TOKENS, _OUTPUT_TOKENS = 32, "128", "64"
_MAX_SCALE = 10


def bench(
    name: Name = None,
    url: Annotated[
        str | None, typer.Option(help="Any OpenAI-compatible server, in place of a fleet.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="The model to ask for. Default: the first listed.")
    ] = None,
    api_key: ApiKey = "",
    concurrency: Annotated[
        list[int] | None,
        typer.Option(
            "--concurrency",
            "-c",
            min=1,
            help="Requests in flight; repeat it for several runs. Default: 4.",
            rich_help_panel=_LOAD,
        ),
    ] = None,
    rate: Annotated[
        list[float] | None,
        typer.Option(
            help="Poisson arrivals a second; repeat it for several runs.", rich_help_panel=_LOAD
        ),
    ] = None,
    requests: Annotated[
        int | None,
        typer.Option(
            min=1,
            help=f"The number of requests in each run. Default: {_REQUESTS}, or a whole trace.",
            rich_help_panel=_LOAD,
        ),
    ] = None,
    prompt_tokens: Annotated[
        str,
        typer.Option(
            metavar="N[-M]", help="Each prompt's length, or a range.", rich_help_panel=_LOAD
        ),
    ] = _PROMPT_TOKENS,
    output_tokens: Annotated[
        str,
        typer.Option(
            metavar="N[-M]", help="Each answer's length, or a range.", rich_help_panel=_LOAD
        ),
    ] = _OUTPUT_TOKENS,
    prefix_tokens: Annotated[
        int,
        typer.Option(
            min=0, help="The length of a prefix that a run's prompts share.", rich_help_panel=_LOAD
        ),
    ] = 0,
    form: Annotated[
        Form,
        typer.Option(
            help="Send prompts as token ids, words or a chat message.", rich_help_panel=_LOAD
        ),
    ] = Form.TOKENS,
    ignore_eos: Annotated[
        bool,
        typer.Option(
            help="Generate the full output length, even past an end token.", rich_help_panel=_LOAD
        ),
    ] = True,
    seed: Annotated[
        int,
        typer.Option(help="The seed of the prompts and the arrival times.", rich_help_panel=_LOAD),
    ] = 0,
    patience_seconds: Annotated[
        int,
        typer.Option(
            min=1, help="A request that gets nothing for this long has hung.", rich_help_panel=_LOAD
        ),
    ] = 300,
    trace: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            dir_okay=False,
            help="Replay the arrival times and lengths in Azure's .csv or Mooncake's .jsonl.",
            rich_help_panel=_TRACE,
        ),
    ] = None,
    speed: Annotated[
        list[float] | None,
        typer.Option(
            help="Replay it this many times as fast; repeat it for several runs. Default: 1.",
            rich_help_panel=_TRACE,
        ),
    ] = None,
    scale: Annotated[
        float,
        typer.Option(help="Multiply each of its lengths by this.", rich_help_panel=_TRACE),
    ] = 1,
    first_token_ms: Annotated[
        int,
        typer.Option(
            min=1,
            help="Goodput's limit on the time to first token (TTFT).",
            rich_help_panel=_REPORT,
        ),
    ] = 2000,
    per_token_ms: Annotated[
        int,
        typer.Option(
            min=1,
            help="Goodput's limit on a request's mean inter-token latency (ITL).",
            rich_help_panel=_REPORT,
        ),
    ] = 100,
    longest_gap_ms: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="Goodput's limit on the longest gap between two tokens of a request.",
            rich_help_panel=_REPORT,
        ),
    ] = None,
    output: Annotated[
        Literal["table", "json"], typer.Option("--output", "-o", rich_help_panel=_REPORT)
    ] = "table",
    plot: Annotated[
        Path | None,
        typer.Option(
            dir_okay=False, help="Write a plot to this SVG file.", rich_help_panel=_REPORT
        ),
    ] = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    admin_port: AdminPort = 8001,
) -> None:
    """Measure latency, throughput and goodput. Exits 1 if any request fails.

    \b
    Examples:
      pdcluster bench -c 1 -c 4 -c 16 --plot bench.svg
      pdcluster bench chat -n prod --rate 2 --prompt-tokens 500-2000 -o json
      pdcluster bench --trace conversation.csv --speed 1 --speed 2
      pdcluster bench --url http://127.0.0.1:9000/v1 --form chat
    """
    from pd_operator.bench.loads import Level, Load
    from pd_operator.bench.plot import plot as draw
    from pd_operator.bench.summary import Objective, Summary
    from pd_operator.loadgen.client import Client

    if url and (name or namespace or context or kubeconfig):
        raise typer.BadParameter("give a URL or a PDCluster, not both", param_hint="--url")
    if url and not re.match(r"https?://[^/]", url):
        raise typer.BadParameter(f"{url!r} must start with http:// or https://", param_hint="--url")
    for option, values in (("--rate", rate), ("--speed", speed)):
        if not all(0 < one < math.inf for one in values or ()):
            raise typer.BadParameter("must be a number above 0", param_hint=option)
    if not 0 < scale <= _MAX_SCALE:
        raise typer.BadParameter(f"must be above 0 and at most {_MAX_SCALE}", param_hint="--scale")
    has_lengths = (prompt_tokens, output_tokens, prefix_tokens) != (
        _PROMPT_TOKENS,
        _OUTPUT_TOKENS,
        0,
    )
    if trace and (concurrency or rate or has_lengths):
        message = "it sets the arrivals and the lengths; change them with --speed and --scale"
        raise typer.BadParameter(message, param_hint="--trace")
    if not trace and (speed or scale != 1):
        raise typer.BadParameter("needs --trace", param_hint="--speed" if speed else "--scale")
    if plot and not plot.parent.is_dir():
        raise typer.BadParameter(f"there is no folder {plot.parent}", param_hint="--plot")
    workload = Workload(
        _lengths(prompt_tokens, "--prompt-tokens"),
        _lengths(output_tokens, "--output-tokens"),
        prefix_tokens,
        form,
        ignore_eos,
    )
    if trace:
        recorded = _read_trace(trace, requests)
        load = Load(workload, len(recorded), seed, recorded, scale)
        levels = [Level("speed", one) for one in speed or [1]]
        asked: dict[str, object] = {"trace": trace.name, "scale": scale}
        about = trace.name + (f", at {scale:g} of its lengths" if scale != 1 else "")
    else:
        load = Load(workload, requests or _REQUESTS, seed)
        levels = [Level("concurrency", one) for one in concurrency or ([] if rate else [4])]
        levels += [Level("rate", one) for one in rate or ()]
        asked = {"promptTokens": prompt_tokens, "outputTokens": output_tokens}
        asked["prefixTokens"] = prefix_tokens
        about = f"{prompt_tokens} tokens in, {output_tokens} out"
        about += f", after a shared {prefix_tokens}" if prefix_tokens else ""

    async def measure(url: str) -> tuple[str, dict[Level, list["Answer"]]]:
        async with Client(url, api_key=api_key, patience_seconds=patience_seconds) as client:
            await client.choose_model(model)
            first = await client.stream(next(workload.requests(f"{seed} warm-up")))
            if not first.ok:
                raise RunError(f"the first request ended in {first.code}: {first.message}")
            answers = {}
            for level in dict.fromkeys(levels):
                span = f", over {load.trace[-1].seconds / level.value:,.0f} s" if trace else ""
                print(f"Sending {load.requests} requests, {level}{span}", file=sys.stderr)
                answers[level] = await load.send(client, level)
            return client.model, answers

    # Each request in flight has a connection. Windows has no such limit, and macOS refuses this.
    with suppress(ImportError, ValueError):
        import resource

        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with ExitStack() as stack:
        if not url:
            place = connect(
                name,
                namespace=namespace,
                context=context,
                kubeconfig=kubeconfig,
                host=host,
                port=port,
                admin_port=admin_port,
            )
            url = stack.enter_context(place).api_url
        try:
            model, answers = asyncio.run(measure(url))
        except RunError as error:
            exit_with_error(str(error))

    objective = Objective(
        first_token_ms / 1000, per_token_ms / 1000, (longest_gap_ms or math.inf) / 1000
    )
    runs = {level: Summary(its, objective) for level, its in answers.items()}
    title = f"{model}: {about}"
    if output == "json":
        limits = {"firstTokenMs": first_token_ms, "perTokenMs": per_token_ms}
        report = {
            "model": model,
            "workload": asked | {"form": form, "requests": load.requests, "seed": seed},
            "objective": limits | ({"longestGapMs": longest_gap_ms} if longest_gap_ms else {}),
            "runs": [{level.kind: level.value, **run.to_json()} for level, run in runs.items()],
        }
        print(json.dumps(report, indent=2))
    else:
        goal = f"first token within {first_token_ms} ms, then {per_token_ms} ms a token"
        goal += f", and no gap over {longest_gap_ms} ms" if longest_gap_ms else ""
        _print_table(title, f"Goodput counts requests with the {goal}.", runs)
    if plot:
        try:
            plot.write_text(draw(title, {str(level): run for level, run in runs.items()}))
        except OSError as error:
            exit_with_error(f"cannot write {plot}: {error.strerror}")
    if failed := [answer for its in answers.values() for answer in its if not answer.ok]:
        first = f"{failed[0].code}: {failed[0].message}"
        exit_with_error(f"{len(failed)} requests failed, the first with {first}")


def _lengths(text: str, option: str) -> range:
    match = re.fullmatch(r"([0-9]{1,7})(?:-([0-9]{1,7}))?", text)
    if match and 1 <= (low := int(match[1])) <= (high := int(match[2] or low)):
        return range(low, high + 1)
    raise typer.BadParameter(f"{text!r} is not a length like 128 or 64-256", param_hint=option)


def _read_trace(path: Path, count: int | None) -> list[Recorded]:
    from pd_operator.loadgen.traces import TraceError, read_trace

    try:
        return read_trace(path, count)
    except TraceError as error:
        raise typer.BadParameter(str(error), param_hint="--trace") from None


def _print_table(title: str, footnote: str, runs: Mapping["Level", "Summary"]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    def spread(latencies: "Latencies") -> str:
        if not latencies:
            return "-"
        return " / ".join(f"{1000 * latencies.percentile(p):,.1f}" for p in (50, 99))

    table = Table("", box=box.SIMPLE_HEAD)
    for level in runs:
        table.add_column(str(level), justify="right", overflow="fold")
    columns = [
        {
            "Requests": ", ".join(f"{count} {code}" for code, count in run.endings.most_common()),
            "Prompt tokens cached": f"{run.cached_tokens / (run.prompt_tokens or 1):.0%}",
            "First token, ms, p50 / p99": spread(run.first_token),
            "Inter-token, ms, p50 / p99": spread(run.inter_token),
            "Whole request, ms, p50 / p99": spread(run.whole_request),
            "Output tokens a second": f"{run.token_rate:,.1f}",
            "Requests a second": f"{run.request_rate:,.2f}",
            "Goodput, requests a second": f"{run.goodput:,.2f}",
            "Good requests, of all sent": f"{run.attainment:.1%}",
        }
        for run in runs.values()
    ]
    for label in columns[0]:
        table.add_row(label, *(column[label] for column in columns))
    Console(markup=False, highlight=False).print(title, table, footnote, sep="\n")
