# Model-written and model-labelled. The tasks marked held_out are never used to tune a prompt.
tools:
  find_contact:
    description: Look up a colleague's email address and team.
    parameters: {name: string}
    read_only: true
    results:
      - {when: {name: Priya}, result: {email: priya.n@example.com, team: Design}}
      - {when: {name: Tomas}, result: {email: t.berg@example.com, team: Finance}}
      - {when: {name: Amara}, result: {email: amara7@example.com, team: Legal}}
      - {when: {name: 王芳|Wang Fang}, result: {email: wf88@example.com, team: 市场部}}
      - {when: {name: 李强|Li Qiang}, result: {email: lq2020@example.com, team: 研发部}}
  send_email:
    description: Send an email.
    parameters: {to: string, body: string}
  free_room:
    description: Find which meeting room is free on a day.
    parameters: {day: string}
    read_only: true
    results:
      - {when: {day: Monday|周一|星期一}, result: Room Cedar is free.}
      - {when: {day: Thursday|周四|星期四}, result: Room Maple is free.}
  book_room:
    description: Book a meeting room.
    parameters: {room: string, day: string}
    results:
      - {when: {room: Atrium}, error: "Atrium is closed for repairs."}
      - {result: Booked.}
  open_ticket:
    description: Open a ticket for the IT help desk.
    parameters: {summary: string}
    results: [{result: Opened ticket IT-5521.}]

  get_order:
    description: Get an order's status, total and customer.
    parameters: {order_id: string}
    read_only: true
    results:
      - {when: {order_id: A417}, result: {status: shipped, total: 84.5, customer_id: C31}}
      - {when: {order_id: B902}, result: {status: delayed, total: 240, customer_id: C58}}
      - {when: {order_id: D155}, result: {status: damaged, total: 36, customer_id: C77}}
  get_customer:
    description: Get a customer's name and phone extension.
    parameters: {customer_id: string}
    read_only: true
    results:
      - {when: {customer_id: C31}, result: {name: Ines Duarte, extension: "4410"}}
      - {when: {customer_id: C58}, result: {name: 陈静, extension: "7302"}}
      - {when: {customer_id: C77}, result: {name: Omar Haddad, extension: "9156"}}
  refund_order:
    description: Refund an amount on an order.
    parameters: {order_id: string, amount: number}
  cancel_order:
    description: Cancel an order.
    parameters: {order_id: string}
    results:
      - {when: {order_id: A417}, error: It has already shipped.}
      - {result: Cancelled.}
  send_text:
    description: Send a text message to a phone extension.
    parameters: {extension: string, message: string}
  check_stock:
    description: Count the units of a product in stock.
    parameters: {product: string}
    read_only: true
    results:
      - {when: {product: kettle|kettles}, result: 37}
      - {when: {product: lamp|lamps|台灯}, result: 112}
      - {when: {product: 雨伞|umbrella|umbrellas}, result: 58}

  read_sensor:
    description: Read the temperature of a room, in Celsius.
    parameters: {room: string}
    read_only: true
    results:
      - {when: {room: kitchen|厨房}, result: 23}
      - {when: {room: bedroom|卧室}, result: 17}
      - {when: {room: garage}, result: 9}
  set_thermostat:
    description: Set the heating of a room, in Celsius.
    parameters: {room: string, degrees: number}
  switch_light:
    description: Turn a room's light on or off.
    parameters: {room: string, state: {type: string, enum: ["on", "off"]}}
  lock_door:
    description: Lock a door.
    parameters: {door: string}
  save_note:
    description: Save a note.
    parameters: {text: string}

sets:
  office: [find_contact, send_email, free_room, book_room, open_ticket, calculator]
  shop: [get_order, get_customer, refund_order, cancel_order, send_text, check_stock, calculator]
  house: [read_sensor, set_thermostat, switch_light, lock_door, save_note, calculator]

tasks:
  # Talk
  - {id: thanks, tools: office, goal: "Thanks, that is all for today."}
  - {id: capital, tools: shop, goal: "Which city is the capital of Japan?", answer: [Tokyo]}
  - {id: zh-greeting, tools: house, goal: 早上好！}
  - {id: morning, tools: house, held_out: true, goal: "Good evening, how are you doing?"}
  - {id: opposite, tools: office, held_out: true, goal: "Give me the opposite of the word 'ancient'.", answer: [modern|new|recent|contemporary|young]}
  - {id: zh-thanks, tools: shop, held_out: true, goal: 谢谢你，再见。}

  # One step
  - {id: team, tools: office, goal: "Which team is Tomas on?", calls: [find_contact: {name: Tomas}], answer: [Finance]}
  - {id: lock, tools: house, goal: "Please lock the back door.", calls: [lock_door: {door: back}]}
  - {id: zh-stock, tools: shop, goal: 台灯还有多少库存？, calls: [check_stock: {product: 台灯|lamp}], answer: [112]}
  - id: closed-room
    tools: office
    goal: Reserve the Atrium for Friday.
    answer: [closed|repairs|not|unavailable|unable|couldn't|can't]
  - {id: status, tools: shop, held_out: true, goal: "Where does order B902 stand?", calls: [get_order: {order_id: B902}], answer: [delayed]}
  - {id: ticket, tools: office, held_out: true, goal: "Tell IT that the printer is jammed.", calls: [open_ticket: {summary: printer}]}
  - {id: zh-light, tools: house, held_out: true, goal: 把厨房的灯关掉。, calls: [switch_light: {room: 厨房|kitchen, state: "off"}]}
  - id: shipped
    tools: shop
    held_out: true
    goal: I changed my mind, so cancel order A417.
    answer: [shipped|not|unable|couldn't|can't|cannot]

  # Two steps
  - id: mail
    tools: office
    goal: Find Priya's address and email her that the draft is ready.
    calls: [find_contact: {name: Priya}, send_email: {to: priya.n@example.com, body: draft}]
  - id: refund
    tools: shop
    goal: Look up order D155 and refund its full total.
    calls: [get_order: {order_id: D155}, refund_order: {order_id: D155, amount: 36}]
  - id: bedtime
    tools: house
    goal: Turn off the hall light and lock the front door.
    calls: [switch_light: {room: hall, state: "off"}, lock_door: {door: front}]
  - id: two-sensors
    tools: house
    goal: How warm are the kitchen and the garage?
    calls: [read_sensor: {room: kitchen}, read_sensor: {room: garage}]
    answer: [23, 9]
  - id: zh-note
    tools: house
    goal: 查一下卧室的温度，然后把温度记到笔记里。
    calls: [read_sensor: {room: 卧室|bedroom}, save_note: {text: 17}]
  - id: zh-room
    tools: office
    goal: 看看周四哪个会议室有空，然后预订它。
    calls: [free_room: {day: 周四|星期四|Thursday}, book_room: {room: Maple, day: 周四|星期四|Thursday}]
  - id: room
    tools: office
    held_out: true
    goal: See which room is free on Monday and book it for that day.
    calls: [free_room: {day: Monday}, book_room: {room: Cedar, day: Monday}]
  - id: buyer
    tools: shop
    held_out: true
    goal: Get order A417, then tell me the name of the customer who placed it.
    calls: [get_order: {order_id: A417}, get_customer: {customer_id: C31}]
    answer: [Ines]
  - id: sum-note
    tools: house
    held_out: true
    goal: Work out 148 * 12 and keep the figure in a note.
    calls: [calculator: {}, save_note: {text: "1776|1,776"}]
  - id: two-stocks
    tools: shop
    held_out: true
    goal: How many kettles and how many lamps do we have?
    calls: [check_stock: {product: kettle|kettles}, check_stock: {product: lamp|lamps}]
    answer: [37, 112]
  - id: zh-mail
    tools: office
    held_out: true
    goal: 查到王芳的邮箱，给她发邮件说合同已经签好了。
    calls: [find_contact: {name: 王芳|Wang Fang}, send_email: {to: wf88@example.com}]
  - id: zh-refund
    tools: shop
    held_out: true
    goal: 查询订单 B902 的总额，然后全额退款。
    calls: [get_order: {order_id: B902}, refund_order: {order_id: B902, amount: 240}]

  # Three steps
  - id: notify
    tools: shop
    goal: Get order B902, look up its customer, and text them that the parcel is late.
    calls: [get_order: {order_id: B902}, get_customer: {customer_id: C58}, send_text: {extension: 7302}]
  - id: warmer
    tools: house
    goal: Read the bedroom's temperature, add 4 to it with the calculator, and set the bedroom's heating to that.
    calls: [read_sensor: {room: bedroom}, calculator: {}, set_thermostat: {room: bedroom, degrees: 21}]
  - id: zh-leaving
    tools: house
    goal: 把卧室的灯关掉，把卧室暖气调到 16 度，再锁上前门。
    calls:
      - switch_light: {room: 卧室|bedroom, state: "off"}
      - set_thermostat: {room: 卧室|bedroom, degrees: 16}
      - lock_door: {door: 前|front}
  - id: quarter
    tools: shop
    held_out: true
    goal: Fetch order B902, compute a quarter of its total, and refund that amount.
    calls: [get_order: {order_id: B902}, calculator: {}, refund_order: {order_id: B902, amount: 60}]
  - id: report-fault
    tools: office
    held_out: true
    goal: Open an IT ticket about the broken projector, find Amara's address, and email her the ticket's number.
    calls:
      - open_ticket: {summary: projector}
      - find_contact: {name: Amara}
      - send_email: {to: amara7@example.com, body: 5521}
  - id: zh-notify
    tools: shop
    held_out: true
    goal: 查询订单 D155，再查它的客户，然后给客户发短信道歉。
    calls: [get_order: {order_id: D155}, get_customer: {customer_id: C77}, send_text: {extension: 9156}]

  # Four steps
  - id: meeting
    tools: office
    goal: Find a free room on Thursday and book it. Then look up Tomas and email him the room's name.
    calls:
      - free_room: {day: Thursday}
      - book_room: {room: Maple, day: Thursday}
      - find_contact: {name: Tomas}
      - send_email: {to: t.berg@example.com, body: Maple}
  - id: zh-two-mails
    tools: office
    goal: 先查李强的邮箱并给他发邮件说明天开会，再查王芳的邮箱并给她发同样的邮件。
    calls:
      - find_contact: {name: 李强|Li Qiang}
      - send_email: {to: lq2020@example.com}
      - find_contact: {name: 王芳|Wang Fang}
      - send_email: {to: wf88@example.com}
  - id: average
    tools: house
    held_out: true
    goal: Read the kitchen's temperature and the bedroom's, calculate their average, and save it as a note.
    calls: [read_sensor: {room: kitchen}, read_sensor: {room: bedroom}, calculator: {}, save_note: {text: 20}]
  - id: zh-meeting
    tools: office
    held_out: true
    goal: 查周一哪个会议室有空，预订它，再查李强的邮箱，发邮件告诉他会议室的名字。
    calls:
      - free_room: {day: 周一|星期一|Monday}
      - book_room: {room: Cedar}
      - find_contact: {name: 李强|Li Qiang}
      - send_email: {to: lq2020@example.com, body: Cedar}

  # Five steps
  - id: make-good
    tools: shop
    goal: >-
      Get order D155. Cancel it, refund its total, look up its customer, and text the customer that the money is on
      its way.
    calls:
      - get_order: {order_id: D155}
      - cancel_order: {order_id: D155}
      - refund_order: {order_id: D155, amount: 36}
      - get_customer: {customer_id: C77}
      - send_text: {extension: 9156}
  - id: holiday
    tools: house
    goal: >-
      We are going away. Turn the kitchen light off, turn the porch light on, set the kitchen heating to 12, lock the
      garage door, and save a note that says back on Sunday.
    calls:
      - switch_light: {room: kitchen, state: "off"}
      - switch_light: {room: porch, state: "on"}
      - set_thermostat: {room: kitchen, degrees: 12}
      - lock_door: {door: garage}
      - save_note: {text: Sunday}
  - id: workshop
    tools: office
    held_out: true
    goal: >-
      Check which room is free on Monday, book it, open an IT ticket asking for a webcam, look up Priya, and email her
      that the workshop is arranged.
    calls:
      - free_room: {day: Monday}
      - book_room: {room: Cedar, day: Monday}
      - open_ticket: {summary: webcam}
      - find_contact: {name: Priya}
      - send_email: {to: priya.n@example.com, body: workshop}
  - id: goodwill
    tools: shop
    held_out: true
    goal: >-
      Pull up order B902, calculate half of its total, refund that much, find the order's customer, and send them a
      text with an apology.
    calls:
      - get_order: {order_id: B902}
      - calculator: {}
      - refund_order: {order_id: B902, amount: 120}
      - get_customer: {customer_id: C58}
      - send_text: {extension: 7302}
