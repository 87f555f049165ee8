"""Real Sentinel services, Clusters and TLS servers."""

import subprocess

from redis.crc import key_slot

from celery_redlock.testing import RedisServer
from celery_redlock.testing.servers import reserved_port

from .waiting import need, until

PROMPT_SYNC = "repl-diskless-sync-delay 0"


def in_sync(replica):
    return replica.client.info("replication").get("master_link_status") == "up"


class Sentinel:
    """A primary, a replica and three sentinels that fail over only when told to."""

    def __init__(self, stack):
        self.primary = stack.enter_context(RedisServer(PROMPT_SYNC))
        self.replica = stack.enter_context(RedisServer(f"replicaof 127.0.0.1 {self.primary.port}"))
        until(lambda: in_sync(self.replica))
        monitor = f"sentinel monitor locks 127.0.0.1 {self.primary.port} 2"
        self.sentinels = [
            stack.enter_context(RedisServer(monitor, sentinel=True)) for _ in range(3)
        ]
        self.broker_url = ";".join(f"sentinel://127.0.0.1:{s.port}" for s in self.sentinels)
        self.url = f"{self.broker_url}/0?master_name=locks"

    def stop_replication(self):
        """Make the replica miss all further writes."""
        self.replica.client.config_set("masterauth", "wrong")
        self.primary.client.client_kill_filter(_type="slave")

    def fail_over(self):
        """Promote the replica behind the old primary's back: it runs on, with its clients."""
        self.replica.client.replicaof("NO", "ONE")
        for sentinel in self.sentinels:
            sentinel.client.execute_command("SENTINEL", "REMOVE", "locks")
            sentinel.client.execute_command(
                "SENTINEL", "MONITOR", "locks", "127.0.0.1", self.replica.port, 2
            )


class Cluster:
    """Three masters. `primary` has the locks' slot, and `replica` follows it."""

    SLOT = key_slot(b"{v1}")

    def __init__(self, stack):
        config = ("cluster-enabled yes", "cluster-node-timeout 60000", PROMPT_SYNC)
        self.servers = [stack.enter_context(RedisServer(*config)) for _ in range(4)]
        self.primary, *self.others, self.replica = self.servers
        slots = [slot for slot in range(16384) if slot != self.SLOT]
        shares = [[self.SLOT, *slots[:5000]], slots[5000:10000], slots[10000:]]
        for epoch, (server, share) in enumerate(zip(self.servers, shares, strict=False), 1):
            self.call(server, "ADDSLOTS", *share)
            self.call(server, "SET-CONFIG-EPOCH", epoch)
        for server in self.servers:
            for other in self.servers:
                self.call(server, "MEET", "127.0.0.1", other.port)
        until(lambda: all(self._settled(server) for server in self.servers))
        self.call(self.replica, "REPLICATE", self.id(self.primary))
        until(lambda: in_sync(self.replica))
        self.url = ";".join(f"redis+cluster://127.0.0.1:{s.port}" for s in self.others)

    stop_replication = Sentinel.stop_replication

    def fail_over(self):
        self.call(self.replica, "FAILOVER", "TAKEOVER")

    def move_slot(self, destination):
        source, target = self.id(self.primary), self.id(destination)
        self.call(destination, "SETSLOT", self.SLOT, "IMPORTING", source)
        self.call(self.primary, "SETSLOT", self.SLOT, "MIGRATING", target)
        while keys := self.call(self.primary, "GETKEYSINSLOT", self.SLOT, 1):
            self.primary.client.migrate("127.0.0.1", destination.port, keys, 0, 5000)
        for server in (destination, self.primary, *self.others):
            self.call(server, "SETSLOT", self.SLOT, "NODE", target)

    def id(self, server):
        return self.call(server, "MYID")

    @staticmethod
    def call(server, *command):
        return server.client.execute_command("CLUSTER", *command)

    def _settled(self, server):
        nodes = self.call(server, "NODES")
        healthy = b"cluster_state:ok" in self.call(server, "INFO")
        return healthy and len(nodes.splitlines()) == 4 and b"handshake" not in nodes


def tls_server(stack, folder):
    """Return a server, its TLS port and the certificate to trust."""
    certificate, key = folder / "server.crt", folder / "server.key"
    subprocess.run(
        [
            *(need("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2"),
            *("-subj", "/CN=localhost", "-addext", "subjectAltName=DNS:localhost,IP:127.0.0.1"),
            *("-keyout", key, "-out", certificate),
        ],
        check=True,
        capture_output=True,
    )
    port = stack.enter_context(reserved_port())
    files = (f"tls-cert-file {certificate}", f"tls-key-file {key}", "tls-auth-clients no")
    return stack.enter_context(RedisServer(f"tls-port {port}", *files)), port, certificate
