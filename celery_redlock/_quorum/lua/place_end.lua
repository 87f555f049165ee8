-- End places for good.
--
-- ARGV     ms for which a late command must not bring one back; then for each place: its sequence's
--          key, its id or only the digest to skip the whole ticket, and its ticket
-- Returns  for each, how many are left in its sequence, counting up to 2. It is 2 as well
--          while the workers may still be putting back what this node has forgotten
clock()
redis.call('HDEL', state, '')  -- lets the writes through when out of memory
local left, guarded = {}, tonumber(redis.call('HGET', state, 'open') or 0) > now
for i = 2, #ARGV, 3 do
  local key, id, ticket = unpack(ARGV, i, i + 2)
  if #id == 16 then
    local prefix = id .. digits(ticket)
    for _, each in ipairs(redis.call('ZRANGEBYLEX', sequences, '[' .. prefix, '(' .. prefix .. '~')) do
      remove(key, id_of(each))
    end
    bury(prefix, 7 * DAY_MS)
  else
    remove(key, id)
    -- One that is older than the server may be brought back by a successor that comes much later.
    bury(id, is_older_than_the_server(ticket) and DAY_MS or ARGV[1] + 0)
  end
  left[#left + 1] = guarded and is_older_than_the_server(ticket) and 2 or #members(id, 2)
end
return left
