"""`headwatch serve`: starts the system, and keeps it running until it is told to stop."""

import sys
import time
from argparse import Namespace

from pipelines.store.address import NONE, without_password
from serving.cli.arguments import read_settings
from serving.cli.launch import launch, url
from serving.settings.places import store_settings, without_unwritable_store


def serve(args: Namespace) -> None:
    settings = without_unwritable_store(read_settings(args))
    with launch(settings) as replicas:
        address = url(settings.host, settings.port)
        store = store_settings(settings)
        print(
            replicas.explain_rules.remote().result(),
            "Headwatch is ready.",
            f"  OpenAI API  {address}/v1",
            f"  Inspector   {address}/monitor/",
            f"  Reports     {address}/monitor/requests",
            f"  Metrics     {url(settings.host, settings.metrics_port)}/metrics",
            f"  Store       {without_password(store.url) if store else NONE}",
            sep="\n",
            flush=True,
        )
        try:
            while True:
                time.sleep(0.5)  # signal.pause() would miss a signal that another thread receives
        except KeyboardInterrupt:
            print("Stopping...", file=sys.stderr, flush=True)
