"The ferry leaves the north bank at six, when the fog is still on the river. It carries the\n\
baker, the teacher, two crates of hens and whoever else has come down the hill in time. There\n\
is no engine. A rope runs from one bank to the other, and everyone on board takes hold of the\n\
rope and pulls. Nobody pulls very hard. The baker has been awake since three, the teacher has a\n\
book in one hand, and the hens are no help at all. But the ferry is light and the hands are\n\
many, and when they all pull at the same time the boat slides over the water as if the river\n\
had tilted. The trouble is the word same. If the front of the boat pulls while the back of the\n\
boat rests, the rope goes slack, the ferry swings into the current, and the hens complain. So\n\
the ferryman counts. He does not pull, and he does not steer. He sits on a barrel in the middle\n\
of the deck and says one, and two, and one, and two, until the south bank comes out of the fog.\n\
One morning the ferry stopped in the middle of the river. The ferryman said one, and nothing\n\
moved. He said two, and nothing moved. Everyone was holding the rope, and everyone was waiting\n\
for somebody else, and in the fog nobody could see who it was. They waited until the sun was\n\
high. Then the fog lifted, and there was the miller, asleep, with the rope wound twice around\n\
his arm. After that the ferryman kept a list. When you step on board he writes down your name,\n\
and when he counts he listens for your answer. If the boat slows, he does not wait for the sun.\n\
He looks at the list, he finds the name that has not answered, and he calls it out across the\n\
deck. It is nearly always the miller. In the evening the ferry goes back. The baker has sold\n\
the bread, the teacher has finished the book, and the crates are empty. The river is higher\n\
than it was in the morning and the rope is wet and cold, but the people know the count by now,\n\
and they say it with him. One, and two, and one, and two. Each of them has pulled a little, and\n\
all of them have come the whole way home.\n"
