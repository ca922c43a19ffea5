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

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"  # before Ray is imported

import ray

import onnxpress


class Embedder:
    def __init__(self, model: ray.ObjectRef, column: str) -> None:
        self.model, self.column = ray.get(model), column

    def __call__(self, batch: dict) -> dict:
        return {**batch, "vector": self.model.embed(batch[self.column].tolist())}


def start_local_ray(home: str) -> None:
    """Even with its usage reports off, Ray asks three clouds' metadata servers where it runs.

    It does not if the home folder describes a cluster, so its processes get a home of their own that does.
    """
    Path(home, "ray_bootstrap_config.yaml").write_text("{}", encoding="utf-8")
    os.environ.update(HOME=home, USERPROFILE=home, PYTHONUSERBASE=site.getuserbase())
    ray.init("local", _node_ip_address="127.0.0.1", include_dashboard=False)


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
        if options.address:
            ray.init(options.address)
        else:
            start_local_ray(home)
        workers = max(int(ray.cluster_resources()["CPU"]) - 1, 1)  # one core is left for reading and writing
        rows = ray.data.read_parquet(options.source).map_batches(
            Embedder,
            fn_constructor_args=(ray.put(model), options.column),
            batch_size=512,
            compute=ray.data.ActorPoolStrategy(size=workers),
        )
        rows.write_parquet(options.output)


if __name__ == "__main__":
    main()
