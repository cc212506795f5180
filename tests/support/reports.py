"""Reading a report's page, and filling a run with text that must stay text in it."""

import json
from html.parser import HTMLParser

from triga import cli

HOSTILE = "</pre><script>document.title = 'run'</script><img src=x onerror=alert(1)>"


class Parsed(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def make_hostile(folder):
    for path in folder.glob("episodes/*/*.json"):
        said = dict.fromkeys(("task", "prompt", "completion", "gold", "answer"), HOSTILE)
        path.write_text(json.dumps(json.loads(path.read_text()) | said))
    assert cli.main(["report", str(folder)]) == 0
