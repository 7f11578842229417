# python examples/ranking/make_shop.py shop.db
# shardmill build examples/ranking/spec.yaml --var "database=$PWD/shop.db" --output out/ranking
source:
  sql: select *, iif(clicked, item, null) as clicked_item from views order by search, item
  connection: "sqlite:///${database}"
features:
  ts: timestamp[s]
join:
  sql: select * from prices
  connection: "sqlite:///${database}"
  features: {valid_from: "timestamp[s]"}
  key: item
  as_of: {time: ts, side_time: valid_from}
  how: inner
history:
  - entity: user
    time: ts
    features:
      liked: {take: list, of: clicked_item, last: 50}
      usual_price: {take: mean, of: price, within: 7d}
  - entity: [user, category]
    time: ts
    features:
      category_views: {take: count}
      category_clicks: {take: sum, of: clicked}
splits:
  time: ts
  until: {train: 2026-03-25, test: null}
sample: {fraction: 0.5, where: clicked == 0, key: [search, item], weight: weight, splits: [train]}
transforms:
  item: [{vocabulary: {shared: items, padding: true}}]
  liked: [{vocabulary: {shared: items, padding: true}}, {pad: 50}]
  relative_price: {compute: price / usual_price, steps: [{impute: 1}, z_score]}
  taste: {compute: category_clicks / (category_views + 2), steps: [{impute: 0}, z_score]}
  item_rate: {from: item, steps: [{target_encode: clicked}, z_score]}
drop: [user, ts, clicked_item, valid_from, category]
label: clicked
