-- Put a backlog in its keys' lines or keep it there, or pass on the turns that it cannot use.
--
-- KEYS[2..]  one lock key for each item
-- ARGV       the backlog's channel; then nothing to pass on, or for each item: since when its
--            first has waited in µs, its limit
-- Returns    for each item 0 if it has its turn, else ms until that may change with no release
local channel, joining = ARGV[1], ARGV[2]
local place = channel .. ' 0'
local fields = redis.call('HMGET', state, 'open', unpack(KEYS, 2))
local open = tonumber(fields[1])
if not open then return redis.error_reply('FLUSHED the marker is gone') end
clock()

local function join(key, rows, since, limit)
  local mine = find(rows, place)
  if not mine then
    mine = {kind = 'w', deadline = 0, slot = 0, limit = limit, owner = place}
    rows[#rows + 1] = mine
  end
  mine.since, mine.tail = since, nil
  -- Otherwise the limit of its last attempt stands: that is newer than any stored one.
  if (limit == SHARED) ~= (mine.limit == SHARED) and kind_of(key) == 'lock' then
    mine.kind, mine.limit = 'w', limit
  end
  if limit == 0 and not is_first(rows, since) then mine.kind = 'w' end
  if mine.kind == 't' then
    -- The worker that asks may have no free slot, so the others hear of it again.
    mine.deadline = now + TURN_MS
    redis.pcall('PUBLISH', channel, '0 ' .. key)
    return 0
  end
  if mine.deadline - now < BACKLOG_MS / 2 then mine.deadline = now + BACKLOG_MS end
  if open > now then return open - now end
  contest(key, rows, mine)
  offer(key, rows, channel)
  if mine.kind == 't' then return 0 end
  local _, soonest = slot_for(key, rows, mine)
  if soonest or limit == 0 then return math.max(soonest or BACKLOG_MS, 1) end
  for _, row in ipairs(rows) do
    if row.kind ~= 'w' then soonest = math.min(soonest or math.huge, row.deadline - now + 1) end
  end
  return soonest or TURN_MS
end

local function pass_on(key, rows)
  local mine, index = find(rows, place)
  if mine and mine.kind == 't' then
    table.remove(rows, index)
    offer(key, rows)
    rows[#rows + 1] = step_back(mine)
  end
  return 1
end

local results = {}
for i = 2, #KEYS do
  local key, rows = KEYS[i], parse(fields[i])
  results[i - 1] =
      joining and join(key, rows, ARGV[2 * i - 2], ARGV[2 * i - 1] + 0) or pass_on(key, rows)
  save(key, rows, fields[i] or '')
end
return results
