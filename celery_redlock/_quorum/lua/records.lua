-- Shared by the scripts that touch records; it is put in front of each.
--
-- KEYS[1] is the state hash. It has no TTL, so no volatile-* policy evicts it. Each lock key
-- names a field of it, the key's record, with one line per entry:
--
--   <kind> <deadline> <since> <slot> <limit> <owner>
--
-- h  a holder                      r  a holder that a renewal has just put back
-- f  a holder whose body has ended x  a holder that an operator has told to stop
-- w  a waiter in the line          t  a waiter whose turn it is; it reserves a slot
local state = KEYS[1]
local now

local function clock()
  local time = redis.call('TIME')
  now = time[1] * 1000 + math.floor(time[2] / 1000)
  return time
end

-- The live entries of a record. `tail` is the text from `since` on; whoever changes that drops it.
local function parse(text)
  local entries = {}
  for kind, deadline, tail, since, slot, limit, owner in
      string.gmatch(text or '', '(.) (%d+)( (%d+) (%d+) (%d+) ([^\n]*)\n)') do
    if deadline + 0 >= now then
      entries[#entries + 1] = {kind = kind, deadline = deadline, tail = tail, since = since,
                               slot = slot + 0, limit = limit + 0, owner = owner}
    end
  end
  return entries
end

local function load(key)
  return parse(redis.call('HGET', state, key))
end

local function save(key, entries)
  local lines = {}
  for i, e in ipairs(entries) do
    local tail = e.tail or table.concat({'', e.since, e.slot, e.limit, e.owner .. '\n'}, ' ')
    lines[i] = e.kind .. ' ' .. e.deadline .. tail
  end
  if lines[1] then
    redis.call('HSET', state, key, table.concat(lines))
  else
    redis.call('HDEL', state, key)
  end
end

local function find(entries, owner)
  for i, entry in ipairs(entries) do
    if entry.owner == owner then return entry, i end
  end
end

-- The key that a holder sets with NX and a TTL.
local function slot_key(key, slot)
  return slot == 0 and key or state .. ':' .. slot .. ':' .. key
end

local function unset(key, entry)
  local name = slot_key(key, entry.slot)
  if redis.call('GET', name) == entry.owner then redis.call('DEL', name) end
end

-- The first slot, counting from `first`, that someone with this limit may take.
-- Any two holders differ in slot, and each one's slot is below the other's limit. That rule is
-- about pairs, so any shared node enforces it, and it keeps the count within the least limit.
local function free_slot(entries, limit, first, ignore_turns)
  local taken, room = {}, limit
  for _, entry in ipairs(entries) do
    if entry.kind ~= 'w' and not (ignore_turns and entry.kind == 't') then
      if entry.slot >= limit then return nil end
      taken[entry.slot] = true
      room = math.min(room, entry.limit)
    end
  end
  for step = 0, room - 1 do
    local slot = (first + step) % room
    if not taken[slot] then return slot end
  end
end

-- Give turns to the oldest waiters while there is room. A waiter is "<channel> <serial>", and
-- one that nobody hears for is dead, unless it belongs to `caller`.
local function offer(key, entries, caller)
  while true do
    local oldest, index, since = nil, nil, math.huge
    for i, entry in ipairs(entries) do
      if entry.kind == 'w' and entry.since + 0 < since then
        oldest, index, since = entry, i, entry.since + 0
      end
    end
    local slot = oldest and free_slot(entries, oldest.limit, 0)
    if not slot or redis.call('EXISTS', slot_key(key, slot)) == 1 then return end
    local channel, serial = string.match(oldest.owner, '^(.*) (%d+)$')
    if redis.pcall('PUBLISH', channel, serial .. ' ' .. key) == 0 and channel ~= caller then
      table.remove(entries, index)
    else
      oldest.kind, oldest.deadline = 't', now + 750
      if slot ~= oldest.slot then oldest.slot, oldest.tail = slot, nil end
    end
  end
end

