"""An incident, or a profile, as one HTML page that needs no network and runs no script."""

from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined

from stallwatch.model.evidence import Evidence
from stallwatch.model.incident import Document, Incident
from stallwatch.model.ranks import name_ranks
from stallwatch.model.text import counted, duration, sentence, step_time
from stallwatch.report.html import folding, grid, hardware, headline, stacks, states, timeline, waits, words
from stallwatch.report.html.source import Sources

__all__ = ["load_templates", "render_profile", "render_report"]

MAX_TEXT = 2000


def render_report(incident: Incident, evidence: Evidence) -> str:
    """The content of report.html. Every list in it is capped, so the page stays small for any size of job."""
    verdict = incident.verdict
    culprits = frozenset(verdict.culprit_ranks if verdict else ())
    page = _environment().get_template("report.html.j2")
    return page.render(
        incident=incident,
        evidence=evidence,
        verdict=verdict,
        role="candidate" if verdict and verdict.undecided else "culprit",
        culprits=culprits,
        sources=Sources(evidence.sources),
        headline=headline.headline(verdict),
        suspects=verdict and headline.suspects(verdict),
        grids=grid.grids(evidence, verdict, culprits),
        diagram=verdict and waits.wait_diagram(verdict),
        states=states.rank_states(evidence, culprits),
        stacks=stacks.training_stacks(evidence, culprits),
        threads=stacks.other_threads(evidence, culprits),
        failures=stacks.failures(evidence, culprits),
        loaders=states.loader_passes(evidence, culprits),
        moments=timeline.moments(incident),
        events=timeline.events(evidence, culprits),
        chart=timeline.chart(evidence, culprits),
        findings=hardware.findings(evidence, culprits),
        gpus=hardware.gpus(evidence, culprits),
        missing=states.missing_evidence(incident, evidence, culprits),
    )


def render_profile(profile: Document) -> str:
    """The page for what `stallwatch profile --json` prints."""
    return _environment().get_template("profile.html.j2").render(profile)


def load_templates() -> None:
    """Compiles the templates, which takes several times as long as rendering a report."""
    environment = _environment()
    for name in environment.list_templates():
        environment.get_template(name)


def _as_text(value: object) -> object:
    """Makes a value printable. Jinja calls it on every value, so no template can emit a control character."""
    return value if isinstance(value, int) or hasattr(value, "__html__") else words.clip(value, MAX_TEXT)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__name__),
        autoescape=True,
        finalize=_as_text,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters.update(
        clip=words.clip,
        counted=counted,
        duration=duration,
        message_lines=words.message_lines,
        name_ranks=name_ranks,
        number="{:,}".format,
        path=words.path,
        sentence=sentence,
        some=folding.first,
        step_time=step_time,
        with_code=words.with_code,
    )
    return environment
