"""The line that each step prints."""

from triga.results import progress


def line_for(successes, capsys):
    metrics = {"step": 0, "eval/success": 0.5} | {f"eval/{name}/success": value for name, value in successes.items()}
    with progress.display(0, 3) as display:
        display.show(metrics)
    return capsys.readouterr().err.strip()


def test_short_task_names_are_shown_and_long_ones_give_way_to_their_range(capsys):
    short = line_for({"push": 0.25, "reach": 0.75}, capsys)
    assert short == "step 0/3  eval/success 50.0%  eval/push/success 25.0%  eval/reach/success 75.0%"
    names = [f"libero_object/pick_up_the_{item}_and_place_it_in_the_basket" for item in ("milk", "butter", "ketchup")]
    long = line_for(dict(zip(names, (0.5, 0.1, 0.9), strict=True)), capsys)
    assert long == "step 0/3  eval/success 50.0%  by task 10% to 90%"
