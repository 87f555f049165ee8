-- Take every key, or none.
--
-- KEYS[2..]  the lock keys
-- ARGV       owner, the caller's place in the line or '', then for each key:
--            its limit, the slot to try first, its ttl in ms. The place "<channel> new" is
--            behind that channel's backlog, wherever that is in the line
-- Returns    1                       granted, every slot being 0
--            {1, slot...}            granted
--            {0, index, firm, owner} refused at that key; firm if a running holder is the reason
--            {2, ms}                 the restart guard holds for that much longer
local owner, place = ARGV[1], ARGV[2]
local behind = string.match(place, '^(.*) new$')
local fields = redis.call('HMGET', state, 'open', unpack(KEYS, 2))
if not fields[1] then return redis.error_reply('FLUSHED the marker is gone') end
clock()

local records, slots, shifted = {}, {1}, false
for i = 2, #KEYS do
  local rows, limit = parse(fields[i]), tonumber(ARGV[3 * i - 3])
  local turn, index = find(rows, place)
  if turn and is_backlog(place) then
    turn.kind, turn.deadline = 'w', now + BACKLOG_MS  -- it stays, for the backlog's next
  elseif turn then
    table.remove(rows, index)
  end
  local mine = find(rows, owner)  -- the same request, sent again
  local slot = mine and mine.slot or free_slot(rows, limit, tonumber(ARGV[3 * i - 2]))
  if not slot then
    -- A key with a ttl of its own lingers: it is neither renewed nor released, so never stale.
    local ttl = ARGV[3 * i - 1]
    local firm, lowest, born = 1, nil, ttl == ARGV[5] and birth() or 0
    for _, row in ipairs(rows) do
      if row.kind ~= 'w' then
        if row.kind ~= 'h' or is_inherited(row, born, ttl) then firm = 0 end
        if not lowest or row.slot < lowest.slot then lowest = row end
      end
    end
    return {0, i - 2, firm, lowest.owner}
  end
  if behind and not mine and find(rows, behind .. ' 0') then return {0, i - 2, 0, ''} end
  records[i], slots[i], shifted = not mine and rows, slot, shifted or slot > 0
end
if tonumber(fields[1]) > now then return {2, fields[1] - now} end

for i = 2, #KEYS do
  local rows, ttl = records[i], ARGV[3 * i - 1]
  if rows then
    if not set(KEYS[i], slots[i], owner, ttl) then return {0, i - 2, 0, ''} end
    rows[#rows + 1] = {kind = 'h', deadline = now + ttl, since = now, slot = slots[i],
                       limit = ARGV[3 * i - 3], owner = owner}
    save(KEYS[i], rows)
  end
end
return shifted and slots or 1
