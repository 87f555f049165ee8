"""Real workers and real lock nodes under faults, judged by a witness that owes nothing to the lock.

app       the tasks, and what their bodies tell the witness
store     a resource that refuses old fencing tokens
transport kombu's for Redis, with a record of the messages that it drops
broker    Redis or RabbitMQ, to look into and to restart
journal   reading the witness
cluster   the processes
faults    what is done to them
load      the calls that are sent meanwhile
pace      waiting that can be called off
run       one run, from start to report
verdict   what counts as an overlap, a lost call or a leftover key
sequences the same for order, workflows and rates
"""
