"""Sending a study to a cluster through Ray's Jobs API, and asking after it."""

import contextlib
import logging
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from streambank.errors import StreambankError

JOB_ID = r"streambank-[0-9a-f]{8}"
MOST_UPLOAD_BYTES = 90 << 20  # Ray takes a working folder of up to 100 MiB over HTTP


@contextlib.contextmanager
def _client(address: str | None) -> Iterator[Any]:
    from streambank.workers.executors.ray_session import jobs_client

    address = address or os.environ.get("RAY_API_SERVER_ADDRESS") or "http://127.0.0.1:8265"
    logging.getLogger("ray").setLevel(logging.WARNING)
    try:
        yield jobs_client(address)
    except Exception as error:
        raise StreambankError(
            f"The Ray dashboard at {address} did not take the request: {str(error).splitlines()[0]} "
            "Check the tunnel (ray dashboard cluster.yaml), the address and the cluster's token."
        ) from error


def submit(path: Path, address: str | None) -> str:
    """Upload the study file and its data file, and nothing else, and start the job. Gives the job's id."""
    import yaml

    from streambank.inputs.rows import read_rows
    from streambank.studies.schema import beside, read_study

    study = read_study(path)
    if "://" not in study.out and not os.path.isabs(study.out):
        raise StreambankError(
            f"out is {study.out!r}, which would vanish with the job. Give a URL, or an absolute path on a shared disk."
        )
    if not os.path.isabs(study.model) and beside(path, study.model) != study.model:
        raise StreambankError(
            f"The model folder {study.model!r} is not uploaded. Give a hub name, or an absolute path on a shared disk."
        )
    sent, data = study.model_dump(mode="json", exclude_unset=True, by_alias=True), Path(beside(path, study.data.source))
    with tempfile.TemporaryDirectory() as folder:
        if data.is_file() and data.stat().st_size <= MOST_UPLOAD_BYTES:
            read_rows(data, needs=study.columns, **study.data.model_dump(exclude={"source"}))
            sent["data"]["source"] = name = "data" + "".join(data.suffixes[-2:])
            shutil.copy(data, f"{folder}/{name}")
        elif not os.path.isabs(study.data.source) and (data.is_file() or "/" not in study.data.source):
            raise StreambankError(
                f"The data file {study.data.source} is missing, or over {MOST_UPLOAD_BYTES >> 20} MiB. "
                "For a large one, give an absolute path on a shared disk."
            )
        Path(folder, "study.yaml").write_text(yaml.safe_dump(sent, sort_keys=False), "utf-8")
        with _client(address) as client:
            return client.submit_job(
                entrypoint="python -m streambank run study.yaml --address auto",
                submission_id=f"streambank-{secrets.token_hex(4)}",
                runtime_env={"working_dir": folder},
            )


def status(job: str | None, address: str | None) -> list[dict[str, str]]:
    """One job, or all of ours, with the end of each one's log."""
    with _client(address) as client:
        jobs = [client.get_job_info(job)] if job else client.list_jobs()
        ours = sorted(
            (each for each in jobs if (each.submission_id or "").startswith("streambank-")),
            key=lambda each: each.start_time,
        )
        found = []
        for each in ours:
            lines = client.get_job_logs(each.submission_id).splitlines() or [each.message or ""]
            found.append(
                {"job": each.submission_id, "status": each.status.value, "log": "\n".join(lines[-(12 if job else 1) :])}
            )
        return found
