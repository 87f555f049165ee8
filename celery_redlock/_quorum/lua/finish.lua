-- Show that a holder's body has ended, so that nobody is dropped in its favour any more.
--
-- KEYS[2..]  the lock keys
-- ARGV       the owner
-- Returns    1
clock()
for i = 2, #KEYS do
  local rows = load(KEYS[i])
  local mine = find(rows, ARGV[1])
  if mine and mine.kind ~= 'x' then
    mine.kind = 'f'
    redis.call('HDEL', state, KEYS[i])  -- lets the write through when out of memory
    save(KEYS[i], rows)
  end
end
return 1
