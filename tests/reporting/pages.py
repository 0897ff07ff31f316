"""A report as its reader sees it."""

import base64
import html
import re
from xml.etree import ElementTree

import ensemble_diag as ed

_NUMBER = r"[+\N{MINUS SIGN}]?\d[\d,]*\.?\d*"


def words(markup):
    return " ".join(html.unescape(re.sub("<[^>]*>", "", markup)).split())


class Page:
    def __init__(self, path):
        self.path, self.markup = path, path.read_text(encoding="utf-8")
        self.text = words(self.markup.partition("<body>")[2])

    @classmethod
    def of(cls, store, folder, **options):
        page = cls(ed.report(store, folder / "report.html", **options))
        assert not re.search(r"(?i)\b(nan|inf)\b", page.text), page.text
        return page

    def part(self, key):
        found = re.search(rf'<(article|section) id="{key}".*?</\1>', self.markup, re.DOTALL)
        if found is None or key.endswith("-evidence"):
            return found[0] if found else ""
        return re.sub(r'<section id="\w+-evidence".*?</section>', "", found[0], flags=re.DOTALL)

    def says(self, key):
        return words(self.part(key))

    def headline(self, key):
        return words(re.search('class="headline">(.*?)</p>', self.part(key))[1])

    def numbers(self, key, after, count=3):
        """The first few that follow some words."""
        found = re.findall(_NUMBER, self.says(key).split(after, 1)[1])[:count]
        return [float(text.replace("\N{MINUS SIGN}", "-").replace(",", "")) for text in found]

    def table(self, key):
        """The first table of a part, as the texts of each row's cells by the row's heading."""
        rows = re.findall(
            "<tr>(.*?)</tr>", self.part(key).split("<tbody>")[1].split("</tbody>")[0], re.DOTALL
        )
        cells = [re.findall("<t[hd].*?>(.*?)</t[hd]>", row, re.DOTALL) for row in rows]
        return {words(first.split("<small>")[0]): [*map(words, (first, *others))] for first, *others in cells}

    def warnings(self):
        return [*map(words, re.findall('<p class="warning.*?>(.*?)</p>', self.markup, re.DOTALL))]

    def code(self, language="python"):
        return html.unescape(re.search(f'<code class="{language}">(.*?)</code>', self.markup, re.DOTALL)[1])

    def run(self):
        """Run the page's Python, and return the names that it leaves."""
        names = {}
        exec(self.code(), names)
        return names

    def downloads(self):
        found = re.findall(r'<a download="([^"]*)" href="data:application/json;base64,([^"]*)"', self.markup)
        return {html.unescape(name): base64.b64decode(content).decode() for name, content in found}

    def recipe(self):
        return ed.Recipe.from_json(next(iter(self.downloads().values())))

    def figures(self):
        """The texts in each figure, by its title."""
        found = re.findall(r'<img src="data:image/svg\+xml;base64,([^"]*)" alt="([^".]*)', self.markup)
        return {
            html.unescape(title): [
                "".join(text.itertext())
                for text in ElementTree.fromstring(base64.b64decode(svg)).iterfind(".//{*}text")
            ]
            for svg, title in found
        }
