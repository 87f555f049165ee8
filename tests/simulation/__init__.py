"""A seeded simulation of the lock's protocol: the real `Locking` and Lua, in virtual time.

timeline  virtual time, and clocks that drift against it
server    a node: the real scripts on an emulated Redis (redis.lua)
network   a fan-out that delays, loses, repeats and reorders
history   the clients and faults that one seed stands for
checks    what must be true of a history

The real fan-out, ledger and waiting line are not in it. The chaos run covers those.
"""
