def prepare():
    with open("tokens.txt", "w") as file:
        file.write("prepared")


def fit(n):
    with open("tokens.txt") as file:
        return {"read": file.read()}
