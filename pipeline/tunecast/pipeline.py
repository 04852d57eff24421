"""The whole job, from top to bottom. The flows, the command line and the Python API all run this.

Only this file knows the order. Each call is a step, which lives in its own folder under `stages`, and which takes what
it can from the store. A step that the config does not ask for does nothing.
"""

from tunecast.engine.run import Run
from tunecast.stages.adapter import adopt
from tunecast.stages.choose import choose
from tunecast.stages.conflicts import refuse_conflicts
from tunecast.stages.convert import convert, free_scratch
from tunecast.stages.data import prepare_data
from tunecast.stages.fidelity import assess, assess_lora, conclude
from tunecast.stages.fit import fit
from tunecast.stages.gate import gate
from tunecast.stages.imatrix import weigh
from tunecast.stages.lora import export_lora
from tunecast.stages.merge import merge
from tunecast.stages.original import score_original, try_metrics
from tunecast.stages.phase import begin, prepare_phase, rows_to_check_on, train_further, turns
from tunecast.stages.phase.judging import check_phases, judge_phases
from tunecast.stages.projector import export_projector
from tunecast.stages.publish import publish
from tunecast.stages.quantize import quantize
from tunecast.stages.reference import record_reference
from tunecast.stages.rehearse import rehearse
from tunecast.stages.sight import with_sight
from tunecast.stages.source import find_source
from tunecast.stages.stamp import stamp
from tunecast.stages.tokenizer import export_tokenizer
from tunecast.stages.train import train
from tunecast.stages.tuning import judge_tuning
from tunecast.stages.verify import verify
from tunecast.stages.verify.diagnosis import require_sound
from tunecast.stages.whole import take_whole


def pipeline(run: Run) -> None:
    refuse_conflicts(run)
    source = find_source(run)
    tokenizer = export_tokenizer(run, source)
    data = prepare_data(run, source, tokenizer)
    phases = [prepare_phase(run, turn, source, tokenizer) for turn in turns(run.config)]
    data = data or rows_to_check_on(run, phases)
    try_metrics(run, data)
    rehearsal = rehearse(run, source, tokenizer, data)

    trained = train(run, source, tokenizer, data, rehearsal)
    adopted = adopt(run, source, tokenizer, data, rehearsal)
    whole = take_whole(run, source, tokenizer, rehearsal)
    tuned = with_sight(run, trained or adopted or whole or begin(run, source, tokenizer, rehearsal), data)
    for turn, rows in zip(turns(run.config), phases, strict=True):
        tuned = train_further(run, turn, rows, tuned, tokenizer)
    reference = record_reference(run, tuned, data)
    original = score_original(run, tuned, data, reference)
    judged = judge_tuning(run, tuned, data, reference, original)
    scored = judge_phases(run, tuned, phases, judged)

    merged = merge(run, tuned, reference)
    projector = export_projector(run, tuned, merged)
    half = convert(run, merged, rehearsal, projector)
    matrix = weigh(run, half, data)
    files = [quantize(run, wanted, half, matrix) for wanted in choose(run, half, matrix, tuned, data, reference)]
    files = [fit(run, file, tuned, data, reference) for file in files]
    free_scratch(run, half)
    files = [stamp(run, file, rehearsal, data) for file in files]

    checked = [verify(run, file, tuned, reference) for file in files]
    require_sound(run, checked, tuned, reference)
    checked = [check_phases(run, file, scored, tuned) for file in checked]
    checked = [assess(run, file, judged) for file in checked]
    conclude(run, checked)
    lora = assess_lora(run, export_lora(run, checked, tuned, rehearsal, reference), judged)

    checked = [gate(run, file, data, reference) for file in checked]
    publish(run, checked, lora, projector, tuned, merged, data)
