"""What the build adds to the manual: the commands' options, links between calls, and offline search."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

from ensemble_diag.cli import program

_SHARED_BY = 5  # an option that so many commands have is described once

# A browser starts no worker from a file, but does from text. The theme's own remedy needs the network.
_WORKER = """if (location.protocol === "file:") {
  const source = URL.createObjectURL(new Blob([%s]));
  window.Worker = class extends Worker { constructor() { super(source); } };
}
"""


# A call that a docstring refers to, as in "as for `evaluate`", or the heading of a call.
_MENTION = re.compile(
    r'<h\d id="(?P<heading>ensemble_diag[\w.]*)"'
    r"|(?P<before>\b(?:[Ss]ee|as|by|for|from|in|of|to)\s+)(?P<code><code>(?:ed\.)?(?P<name>[\w.]+)</code>)"
)


def on_page_markdown(markdown: str, **_: Any) -> str:
    return markdown.replace("<!-- commands -->", _commands()) if "<!-- commands -->" in markdown else markdown


def on_page_content(html: str, **_: Any) -> str:
    """Link each mention of a public call to its entry, preferring a method of the class being described."""
    anchors = set(re.findall(r'id="(ensemble_diag[\w.]*)"', html))
    heading = ""

    def linked(match: re.Match[str]) -> str:
        nonlocal heading
        heading = match["heading"] or heading
        scopes = [heading, heading.rpartition(".")[0], "ensemble_diag", "ensemble_diag.ensembles"]
        targets = [target for scope in scopes if (target := f"{scope}.{match['name']}") in anchors]
        if not targets or targets[0] == heading:
            return match[0]
        return f'{match["before"]}<a href="#{targets[0]}">{match["code"]}</a>'

    return _MENTION.sub(linked, html)


def on_post_build(config: Any) -> None:
    site = Path(config.site_dir)
    # The search treats a leading hyphen as an operator. search.js makes the same change to each query.
    index = site / "search" / "search_index.json"
    index.write_text(re.sub(r"--(?=[a-z])", "\u2011\u2011", index.read_text("utf-8")), "utf-8")

    [worker] = site.glob("assets/javascripts/workers/search.*.js")
    [substitute] = config.extra["polyfills"]
    (site / substitute).write_text(_WORKER % json.dumps(worker.read_text("utf-8")), "utf-8")


def _commands() -> str:
    commands = program().commands
    options = {
        name: [_described(each) for each in command.params if each.opts[0].startswith("-")]
        for name, command in commands.items()
    }
    counts = Counter(option for own in options.values() for option in own)
    shared = [option for option, count in counts.items() if count >= _SHARED_BY]
    parts = ["## Shared options", *(f"#### {flags}\n\n{text}" for flags, text in shared), "## Commands"]
    for name, command in commands.items():
        arguments = " ".join(
            each.metavar or each.name.upper() for each in command.params if not each.opts[0].startswith("-")
        )
        parts += [f"### {name}", f"`ensemble-diag {name} {arguments}`", _plain(command.help)]
        parts.append(_listed([option for option in options[name] if option not in shared]))
        if common := [flags for flags, text in options[name] if (flags, text) in shared]:
            parts.append(f"It has these [shared options](#shared-options): {', '.join(common)}.")
    return "\n\n".join(parts)


def _described(option: Any) -> tuple[str, str]:
    flags = ", ".join(f"`{flag}`" for flag in [*option.opts, *option.secondary_opts])
    default = f" The default is `{option.default}`." if option.default and not option.is_flag else ""
    return flags, _plain(option.help or "") + default


def _listed(options: list[tuple[str, str]]) -> str:
    return "\n".join(f"- {flags}: {text}" for flags, text in options)


def _plain(text: str) -> str:
    return text.replace("*", r"\*").replace("_", r"\_")
