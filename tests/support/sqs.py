"""kombu's real SQS transport, on moto's stand-in for the service."""

from celery_redlock.testing.servers import reserved_port

#: For a worker: its event loop would need pycurl.
WITHOUT_CURL = "from kombu.transport import SQS; SQS.Transport.implements['asynchronous'] = False"


def queue(stack, name, **attributes):
    """Make a queue, and return the settings of an app that uses it."""
    import boto3
    from moto.server import ThreadedMotoServer

    port = stack.enter_context(reserved_port())
    server = ThreadedMotoServer("127.0.0.1", port, verbose=False)
    server.start()
    stack.callback(server.stop)
    keys = {"aws_access_key_id": "key", "aws_secret_access_key": "secret"}
    client = boto3.client("sqs", "us-east-1", endpoint_url=f"http://127.0.0.1:{port}", **keys)
    fifo = {"FifoQueue": "true"} if name.endswith(".fifo") else {}
    url = client.create_queue(QueueName=name, Attributes=attributes | fifo)["QueueUrl"]
    stack.callback(client.delete_queue, QueueUrl=url)
    options = {"is_secure": False, "wait_time_seconds": 0, "polling_interval": 0.1}
    return {
        "broker_url": f"sqs://key:secret@127.0.0.1:{port}",
        "broker_transport_options": options,
        "task_default_queue": name,
        "worker_enable_remote_control": False,
    }
