"""What the tests of the demo page share: a bundle to visit, and a server for it."""

import collections
from pathlib import Path

import onnxpress
from onnxpress.web.runtime import cached_runtime, local_runtime
from onnxpress.web.site import file_inside


def built(source, **options):
    return onnxpress.build(
        source, source.parent / "out", target="web", precision="fp32", verify=False, **options
    ).bundle


class Host:
    """A file server that counts what it is asked for. `instead` has what to send in place of some files."""

    def __init__(self, bundle):
        self.bundle, self.runtime = bundle, local_runtime(cached_runtime())
        self.asked, self.instead = collections.Counter(), {}

    def __call__(self, name):
        self.asked[Path(name).name] += 1
        return self.instead.get(Path(name).name, self.runtime.get(name) or file_inside(self.bundle, name))


def status(page):
    page.locator("#status:has-text('Ready'), #status.error").wait_for()
    return page.inner_text("#status")
