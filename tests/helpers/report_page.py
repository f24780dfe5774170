"""Parsing report.html."""

from html.parser import HTMLParser


class ParsedPage(HTMLParser):
    """`visible_tags` and `visible_text` exclude the content of `details` elements."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.visible_tags, self.visible_text, self._details_depth = [], "", 0
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]
        self._details_depth += tag == "details"
        if not self._details_depth:
            self.visible_tags.append(tag)

    def handle_endtag(self, tag):
        self._details_depth -= tag == "details"

    def handle_data(self, data):
        self.text += data
        if not self._details_depth:
            self.visible_text += f" {data}"
