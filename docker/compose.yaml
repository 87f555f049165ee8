x-redis: &redis
  image: redis:8-alpine
  user: redis
  restart: unless-stopped
  healthcheck:
    test: [CMD, redis-cli, -e, ping]
    interval: 5s
    timeout: 3s

# A node needs no persistence: after a restart it grants nothing new for one TTL.
x-node: &node
  <<: *redis
  command: [redis-server, --save, "", --appendonly, "no"]

x-app: &app
  build:
    context: ..
    dockerfile: docker/Dockerfile
  init: true
  restart: unless-stopped
  environment:
    CELERY_BROKER_URL: redis://broker:6379/0
    REDLOCK_NODES: redis://node1:6379,redis://node2:6379,redis://node3:6379,redis://node4:6379,redis://node5:6379
  # Not the nodes' health: a majority is enough, and tasks wait for one.
  depends_on:
    broker: {condition: service_healthy}
  healthcheck:
    test: [CMD, celery, -A, tasks, redlock, doctor]
    interval: 15s
    timeout: 15s
    start_period: 60s  # fresh nodes do not vote for their first 30 s

x-worker: &worker
  <<: *app
  command: [celery, -A, tasks, worker, --concurrency=2, --loglevel=info]
  stop_grace_period: 60s  # running tasks finish, and keep their locks meanwhile

x-beat: &beat
  <<: *app
  command: [celery, -A, tasks, beat, -S, "celery_redlock.beat:Scheduler", --loglevel=info]

services:
  node1: *node
  node2: *node
  node3: *node
  node4: *node
  node5: *node
  broker:
    <<: *redis
    command: [redis-server, --appendonly, "yes"]
    volumes: ["broker:/data"]
  worker1: *worker
  worker2: *worker
  beat1: *beat
  beat2: *beat

volumes:
  broker: {}
