-- Have a workflow hold the keys that one of its leases holds, until it is released.
--
-- KEYS[7..]  the lock keys
-- ARGV       the lease's owner; the workflow's owner; its sequence's key; its own place's id,
--            ticket and JSON; then for each key the slot that a majority has given the lease
-- Returns    1 if done, else 0
clock()
local records = {}
for i = 7, #KEYS do
  local rows = load(KEYS[i])
  local lease = find(rows, ARGV[1])
  if not lease or lease.kind == 'x' or lease.slot ~= ARGV[i] + 0 then return 0 end
  local kept = find(rows, ARGV[2])
  if kept then  -- an older worker may have given it a slot on which this node was outvoted
    kept.slot, kept.tail = lease.slot, nil
  else
    rows[#rows + 1] = {kind = 'k', deadline = now + FOR_EVER, since = now, slot = lease.slot,
                       limit = lease.limit, owner = ARGV[2]}
  end
  records[i] = rows
end
-- Its own place comes first in its sequence, and is how a worker finds a workflow that has died.
if not put(ARGV[3], ARGV[4], ARGV[5], ARGV[6], 0) then return 0 end
for i, rows in pairs(records) do save(KEYS[i], rows) end
return 1
