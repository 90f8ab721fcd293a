"""Facts to remember, and the questions that ask for them. All are model-written."""

# Each subject with each of its kinds of detail.
_PEOPLE = ["sister", "neighbour", "dentist", "cousin", "teacher", "landlord", "niece", "plumber"]
_DETAILS = [
    ("My {} is called {}.", "What is my {}'s name?", "Olga Viktor Priya Samuel Greta Hassan Yuki Bruno"),
    ("My {} lives in {}.", "Where does my {} live?", "Lisbon Oslo Denver Nairobi Osaka Lima Perth Krakow"),
    ("My {} plays the {}.", "Which instrument does my {} play?", "cello flute banjo harp oboe trumpet accordion tuba"),
    ("My {} keeps a pet {}.", "What pet does my {} have?", "parrot ferret turtle rabbit lizard hamster goat snake"),
    ("My {} drives a {} van.", "What colour is my {}'s van?", "purple yellow green orange silver brown pink white"),
]
FACTS = [
    (told.format(person, answer), asked.format(person), answer)
    for told, asked, answers in _DETAILS
    for person, answer in zip(_PEOPLE, answers.split(), strict=True)
]


# Each question shares no word with its fact, function words aside.
PARAPHRASES = [
    ("The vault opens with the digits 7391.", "What is the code for the safe?"),
    ("Our founder was born in Porto.", "Where does the person who started the company come from?"),
    ("Rent is due on the fifth of each month.", "When must the tenant pay for the flat?"),
    ("The dog is allergic to chicken.", "Which food makes the pet ill?"),
    ("The wedding will be held in a lighthouse.", "Where are they getting married?"),
    ("Maria works as a nurse at night.", "What is her profession?"),
    ("The ferry leaves at dawn from pier nine.", "When does the boat depart?"),
    ("Our car is a red Volvo.", "What vehicle do we drive?"),
    ("The thief escaped through the chimney.", "How did the burglar get away?"),
    ("Lunch costs twelve euros.", "What is the price of the midday meal?"),
    ("The twins are learning the violin.", "Which instrument do the children study?"),
    ("The contract was signed by Ingrid Holm.", "Who put their name to the agreement?"),
    ("Grandfather served in the navy.", "Was any relative in the military?"),
    ("The garden is full of tulips.", "Which flowers grow in the yard?"),
    ("The warranty lasts three years.", "How long is the guarantee?"),
    ("A storm destroyed the old bridge.", "What damage did the bad weather do?"),
    ("The chef refuses to use butter.", "Which ingredient does the cook avoid?"),
    ("Our team lost the final on penalties.", "How did the football match end?"),
    ("Take two pills after breakfast.", "What is the dose of the medicine?"),
    ("The museum is shut on Mondays.", "On which day is the gallery closed?"),
]
