-- Have a workflow hold the keys that one of its leases holds, until it is released.
--
-- KEYS[7..]  the lock keys
-- ARGV       the lease's owner; the workflow's owner; its sequence's key; its own place's id,
--            ticket and JSON; then for each key the "<slot> <limit>" that a majority has granted
-- Returns    1 if done, else 0
clock()

-- An earlier workflow that is in the way of a majority's grant has ended, and this node missed that.
local function is_over(row, slot, limit)
  return row.kind == 'k' and row.since * 1000 < ARGV[5] + 0
      and string.sub(row.owner, 1, 12) ~= string.sub(ARGV[2], 1, 12)
      and free_slot({row}, limit, slot) ~= slot
end

local records, has_all = {}, true
for i = 7, #KEYS do
  local slot, limit = string.match(ARGV[i], '^(%d+) (%d+)$')
  if not slot then return 0 end
  local rows, found = {}, load(KEYS[i])
  for _, row in ipairs(found) do
    if not is_over(row, slot + 0, limit + 0) then rows[#rows + 1] = row end
  end
  if #rows < #found then save(KEYS[i], rows) end
  local lease, kept = find(rows, ARGV[1]), find(rows, ARGV[2])
  if not lease or lease.kind == 'x' or lease.slot ~= slot + 0 then
    has_all = false
  elseif kept then  -- an older worker may have given it a slot on which this node was outvoted
    kept.slot, kept.tail = lease.slot, nil
  else
    rows[#rows + 1] = {kind = 'k', deadline = now + FOR_EVER, since = now, slot = lease.slot,
                       limit = lease.limit, owner = ARGV[2]}
  end
  records[i] = rows
end
-- Its own place comes first in its sequence, and is how a worker finds a workflow that has died.
if not (has_all and put(ARGV[3], ARGV[4], ARGV[5], ARGV[6], 0)) then return 0 end
for i, rows in pairs(records) do save(KEYS[i], rows) end
return 1
