"""A seeded simulation of the lock: the real protocol, transport and Lua, in virtual time.

timeline  virtual time, and clocks that drift against it
server    a node: the real scripts on an emulated Redis (redis.lua)
network   links that stall, break and go silent, under the real `Nodes`
history   the clients and faults that one seed stands for
checks    what must be true of a history

Threads, the ledger and the waiting line are not in it. The chaos run covers those.
"""
