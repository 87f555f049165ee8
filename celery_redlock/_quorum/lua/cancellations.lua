-- Shared by the scripts that ask whether a call will still do its work.
--
-- KEYS[2] is the hash of revoked task ids, each with the node's time in ms at its revoke. The
-- empty id stands for tasks that were terminated by their stamps.
local REMEMBERED_MS, STAMPS_MS = 10800000, 5000  -- as a worker remembers; until each has heard

local function is_revoked(task_id)
  local found = redis.call('HMGET', KEYS[2], task_id, '')
  return found[1] or (found[2] and found[2] + STAMPS_MS > now)
end

