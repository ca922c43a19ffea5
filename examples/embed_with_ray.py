"""Embed a folder of Parquet files with Ray Data.

    pip install "ray[data]"
    python examples/embed_with_ray.py out/embedder texts/ vectors/

It starts Ray on this machine alone. With --address, it joins your cluster instead, whose workers need only
onnxpress-runtime: the model travels to them as a pickle that holds its files.
"""

import argparse
import os
import site
import tempfile
from pathlib import Path
from typing import Any

import onnxpress


class Embedder:
    def __init__(self, model: Any, column: str) -> None:
        self.model, self.column = model, column

    def __call__(self, batch: dict) -> dict:
        return {**batch, "vector": self.model.embed(batch[self.column].tolist())}


def keep_ray_local(home: str) -> None:
    """Ray reads these settings as it is imported.

    Unless clusters are switched off, it replaces 127.0.0.1 with the machine's outward address. And even with its usage
    reports off, it asks three clouds' metadata servers where it runs, unless the home folder describes a cluster.
    """
    Path(home, "ray_bootstrap_config.yaml").write_text("{}", encoding="utf-8")
    os.environ.update(HOME=home, USERPROFILE=home, PYTHONUSERBASE=site.getuserbase())
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # despite its name, it decides on Linux too


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle")
    # Expanded now, since ~ will soon mean a temporary folder, which is deleted at the end.
    parser.add_argument("source", type=os.path.expanduser, help="a folder of Parquet files")
    parser.add_argument(
        "output", type=os.path.expanduser, help="a folder for the same rows with their vectors, in any order"
    )
    parser.add_argument("--column", default="text")
    parser.add_argument("--address", help="of a running cluster")
    options = parser.parse_args()

    model = onnxpress.load(options.bundle, threads=1)  # Ray gives each worker one core
    with tempfile.TemporaryDirectory() as home:
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        if not options.address:
            keep_ray_local(home)
        import ray  # only now, with its settings made

        if options.address:
            ray.init(options.address)
        else:
            ray.init("local", _node_ip_address="127.0.0.1", include_dashboard=False)
        workers = max(int(ray.cluster_resources()["CPU"]) - 1, 1)  # one core is left for reading and writing
        rows = ray.data.read_parquet(options.source).map_batches(
            Embedder,
            fn_constructor_args=(model, options.column),
            batch_size=512,
            compute=ray.data.ActorPoolStrategy(size=workers),
        )
        rows.write_parquet(options.output)


if __name__ == "__main__":
    main()
