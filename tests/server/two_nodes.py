"""A Ray cluster of two nodes on loopback, as a program, so that no test process imports Ray.

It prints its address and the variables that a driver needs, as JSON. Then it obeys lines on its
standard input, prints "done" after each, and stops its nodes when the input ends.
"""

import contextlib
import json
import os
import sys

from pcmm_torch._server.ray_node import LOOPBACK, NODE, private_environment


def main():
    import psutil  # Ray brings its own copy
    from ray.cluster_utils import Cluster

    def workers():
        found = []
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if "".join(child.cmdline()).startswith("ray::Worker"):
                    found.append(child)
        return found

    options = NODE | {"node_ip_address": LOOPBACK, "include_dashboard": False}
    cluster = Cluster(initialize_head=True, head_node_args=options)
    try:
        second = cluster.add_node(**options)
        names = ("HOME", "RAY_AUTH_MODE", "RAY_AUTH_TOKEN", "RAY_TMPDIR")
        variables = {name: os.environ[name] for name in names}
        print(json.dumps({"address": cluster.address, "variables": variables}), flush=True)
        for command in map(str.strip, sys.stdin):
            if command == "freeze the workers":
                for worker in workers():
                    worker.suspend()
            elif command == "thaw the workers":
                for worker in workers():
                    worker.resume()
            elif command == "kill a worker":
                workers()[0].kill()
            elif command == "kill the workers":
                for worker in workers():
                    worker.kill()
            elif command == "kill a node":
                cluster.remove_node(second, allow_graceful=False)
            else:
                raise ValueError(command)
            print("done", flush=True)
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    with private_environment():
        import ray  # noqa: F401

        main()
