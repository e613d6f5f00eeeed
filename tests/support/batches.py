"""Write a batch's file, and read its results."""

import json

from support.servers import user, wait_until

CHAT = "/v1/chat/completions"
ENDED = ("completed", "failed", "expired", "cancelled")


def line(custom_id, url=CHAT, **body):
    defaults = {"messages": user(f"Hi {custom_id}"), "max_tokens": 4, "temperature": 0} if url == CHAT else {}
    return json.dumps(
        {"custom_id": custom_id, "method": "POST", "url": url, "body": defaults | body}, ensure_ascii=False
    )


def start(client, lines, endpoint=CHAT, **fields):
    content = lines if isinstance(lines, bytes) else "\n".join(lines).encode()
    file = client.files.create(file=("requests.jsonl", content), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint=endpoint, **{"completion_window": "24h"} | fields)


def finish(client, batch):
    """The batch once it has ended, and the lines of its output and of its error file."""
    wait_until(lambda: client.batches.retrieve(batch.id).status in ENDED, 240, 0.2)
    batch = client.batches.retrieve(batch.id)
    texts = (client.files.content(name).text if name else "" for name in (batch.output_file_id, batch.error_file_id))
    output, errors = ([json.loads(each) for each in text.splitlines()] for text in texts)
    assert (batch.request_counts.completed, batch.request_counts.failed) == (len(output), len(errors))
    assert batch.request_counts.total == len(output) + len(errors)
    return batch, output, errors


def num_completed(client, batch):
    return client.batches.retrieve(batch.id).request_counts.completed
