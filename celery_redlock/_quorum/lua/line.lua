-- Put waiters in the line or keep them there, and give out the turns that are due.
--
-- KEYS[2..]  one lock key for each item
-- ARGV       the process's channel, then for each item: serial, waiting since in µs, limit
-- Returns    for each item 0 if it has its turn; else ms to wait if only time will bring it, or -1.
--            A workflow's key counts as a long wait
local channel = ARGV[1]
local open = tonumber(redis.call('HGET', state, 'open'))
if not open then return redis.error_reply('FLUSHED the marker is gone') end
clock()

local results = {}
for i = 2, #KEYS do
  local key, at = KEYS[i], 3 * i - 4
  local place, rows = channel .. ' ' .. ARGV[at], load(key)
  local mine = find(rows, place)
  if not mine then
    mine = {kind = 'w', since = ARGV[at + 1], slot = 0, limit = tonumber(ARGV[at + 2]),
            owner = place}
    rows[#rows + 1] = mine
  end
  contest(key, rows, mine)
  mine.deadline = now + (mine.kind == 't' and TURN_MS or PLACE_MS)
  if open <= now then offer(key, rows, channel) end
  save(key, rows)
  local slot, wait = slot_for(key, rows, mine)
  for _, row in ipairs(slot and {} or rows) do
    if row.kind == 'k' then wait = wait or BACKLOG_MS end
  end
  results[i - 1] = mine.kind == 't' and 0 or wait and math.max(wait, 1) or -1
end
return results
